// The parts of CUDA's bf16 API that DeepSpeed uses and some HIP lacks, with NVIDIA's results.
//
// Each is a template, so that it counts only where it is missing: a plain function of HIP's own
// wins overload resolution. None builds on HIP's bit casts, which convert values in HIP 6.2.
#pragma once

#include <hip/hip_runtime.h>

#include <climits>
#include <cstdint>
#include <limits>

#pragma push_macro("__HOST_DEVICE__")  // HIP 6.1 redefines it as `static inline`
#undef __HOST_DEVICE__
#if HIP_VERSION_MAJOR == 6 && HIP_VERSION_MINOR == 0
// Its functions are not inline, and would collide at link time.
#pragma clang attribute push(__attribute__((internal_linkage)), apply_to = function)
#include <hip/hip_bf16.h>
#pragma clang attribute pop
#else
#include <hip/hip_bf16.h>
#endif
#pragma pop_macro("__HOST_DEVICE__")

#define DS_ROCM_COMPAT_INLINE __host__ __device__ inline
#define DS_ROCM_COMPAT_IF_MISSING template <typename = void> DS_ROCM_COMPAT_INLINE

namespace ds_rocm_compat::bf16 {

DS_ROCM_COMPAT_INLINE float widen(__hip_bfloat16 value)
{
    return __builtin_bit_cast(float, uint32_t(__builtin_bit_cast(uint16_t, value)) << 16);
}

DS_ROCM_COMPAT_INLINE __hip_bfloat16 round(float value)
{
    const auto bits = __builtin_bit_cast(uint32_t, value);
    const uint16_t nearest_even = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_bit_cast(__hip_bfloat16, value == value ? nearest_even : uint16_t(0x7fff));
}

// Going through the nearest float would round twice. A float that is cut short, and made odd
// if anything was cut, keeps a tie apart from a near tie.
DS_ROCM_COMPAT_INLINE __hip_bfloat16 round(double value)
{
    const float nearest = float(value);
    const uint32_t cut = __builtin_bit_cast(uint32_t, nearest) - (__builtin_fabs(nearest) > __builtin_fabs(value));
    return round(__builtin_bit_cast(float, cut | (nearest != value)));
}

DS_ROCM_COMPAT_INLINE __hip_bfloat16 round_magnitude(uint64_t magnitude, bool negative)
{
    const int excess = 40 - __builtin_clzll(magnitude | 1 << 23);  // the bits that a float cannot hold
    const uint64_t unit = uint64_t(1) << excess;
    const float odd = float(uint32_t(magnitude >> excess) | ((magnitude & (unit - 1)) != 0)) * float(unit);
    return round(negative ? -odd : odd);
}

template <typename Int> DS_ROCM_COMPAT_INLINE __hip_bfloat16 from_integer(Int value)
{
    return round_magnitude(value < 0 ? -uint64_t(value) : uint64_t(value), value < 0);
}

template <typename Int> DS_ROCM_COMPAT_INLINE Int to_integer(__hip_bfloat16 value)
{
    constexpr Int lowest = std::numeric_limits<Int>::min(), highest = std::numeric_limits<Int>::max();
    const float whole = __builtin_rintf(widen(value));
    if (whole != whole) return sizeof(Int) == 8 ? Int(uint64_t(1) << 63) : Int(0);
    return whole <= float(lowest) ? lowest : whole >= float(highest) ? highest : Int(whole);
}

}  // namespace ds_rocm_compat::bf16

#define DS_ROCM_COMPAT_CONVERSIONS(name, Int)                                    \
    DS_ROCM_COMPAT_IF_MISSING __hip_bfloat16 __##name##2bfloat16_rn(Int value)   \
    {                                                                            \
        return ds_rocm_compat::bf16::from_integer(value);                        \
    }                                                                            \
    DS_ROCM_COMPAT_IF_MISSING Int __bfloat162##name##_rn(__hip_bfloat16 value)   \
    {                                                                            \
        return ds_rocm_compat::bf16::to_integer<Int>(value);                     \
    }
DS_ROCM_COMPAT_CONVERSIONS(short, short)
DS_ROCM_COMPAT_CONVERSIONS(ushort, unsigned short)
DS_ROCM_COMPAT_CONVERSIONS(int, int)
DS_ROCM_COMPAT_CONVERSIONS(uint, unsigned int)
DS_ROCM_COMPAT_CONVERSIONS(ll, long long)
DS_ROCM_COMPAT_CONVERSIONS(ull, unsigned long long)

DS_ROCM_COMPAT_IF_MISSING __hip_bfloat162 __float2bfloat162_rn(float value)
{
    return {ds_rocm_compat::bf16::round(value), ds_rocm_compat::bf16::round(value)};
}

// Every HIP up to 6.4 has this one, and rounds some values twice.
#define __double2bfloat16(value) ds_rocm_compat::bf16::round(double(value))

// HIP 6.0 has no operators.
#define DS_ROCM_COMPAT_ARITHMETIC(op)                                                                       \
    DS_ROCM_COMPAT_IF_MISSING __hip_bfloat16 operator op(const __hip_bfloat16& a, const __hip_bfloat16& b)  \
    {                                                                                                       \
        using namespace ds_rocm_compat;                                                                     \
        return bf16::round(bf16::widen(a) op bf16::widen(b));                                               \
    }                                                                                                       \
    DS_ROCM_COMPAT_IF_MISSING __hip_bfloat162 operator op(const __hip_bfloat162& a, const __hip_bfloat162& b) \
    {                                                                                                       \
        return {a.x op b.x, a.y op b.y};                                                                    \
    }                                                                                                       \
    DS_ROCM_COMPAT_IF_MISSING __hip_bfloat16& operator op##=(__hip_bfloat16& a, const __hip_bfloat16& b)    \
    {                                                                                                       \
        return a = a op b;                                                                                  \
    }
DS_ROCM_COMPAT_ARITHMETIC(+)
DS_ROCM_COMPAT_ARITHMETIC(-)
DS_ROCM_COMPAT_ARITHMETIC(*)
DS_ROCM_COMPAT_ARITHMETIC(/)

#define DS_ROCM_COMPAT_COMPARISON(op)                                                             \
    DS_ROCM_COMPAT_IF_MISSING bool operator op(const __hip_bfloat16& a, const __hip_bfloat16& b)  \
    {                                                                                             \
        return ds_rocm_compat::bf16::widen(a) op ds_rocm_compat::bf16::widen(b);                  \
    }
DS_ROCM_COMPAT_COMPARISON(==)
DS_ROCM_COMPAT_COMPARISON(!=)
DS_ROCM_COMPAT_COMPARISON(<)
DS_ROCM_COMPAT_COMPARISON(>)
DS_ROCM_COMPAT_COMPARISON(<=)
DS_ROCM_COMPAT_COMPARISON(>=)
