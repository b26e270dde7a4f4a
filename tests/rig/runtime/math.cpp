// The llvm.amdgcn.* arithmetic intrinsics. These round correctly; the hardware is off by up to 1 ulp.
#include <algorithm>
#include <cmath>
#include <cstdint>

extern "C" {
float rig_rsq_f32(float x) { return 1 / std::sqrt(double(x)); }
double rig_rsq_f64(double x) { return 1 / std::sqrt(x); }
float rig_rcp_f32(float x) { return 1 / x; }
double rig_rcp_f64(double x) { return 1 / x; }
float rig_exp2_f32(float x) { return std::exp2(x); }
float rig_log_f32(float x) { return std::log2(x); }
float rig_sqrt_f32(float x) { return std::sqrt(x); }
float rig_sin_f32(float turns) { return std::sin(2 * M_PI * turns); }
float rig_cos_f32(float turns) { return std::cos(2 * M_PI * turns); }
int rig_sdot4(int a, int b, int sum, bool)
{
    for (int bit = 0; bit < 32; bit += 8) sum += static_cast<signed char>(a >> bit) * static_cast<signed char>(b >> bit);
    return sum;
}
int rig_sudot4(bool, int a, bool, int b, int sum, bool) { return rig_sdot4(a, b, sum, false); }  // ours are all signed
float rig_fmul_legacy(float a, float b) { return a == 0 || b == 0 ? 0 : a * b; }
float rig_fmed3_f32(float a, float b, float c) { return std::max(std::min(a, b), std::min(std::max(a, b), c)); }
}
