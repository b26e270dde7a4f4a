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
float rig_fmul_legacy(float a, float b) { return a == 0 || b == 0 ? 0 : a * b; }
float rig_fmed3_f32(float a, float b, float c) { return std::max(std::min(a, b), std::min(std::max(a, b), c)); }
}
