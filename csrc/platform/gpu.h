// All that our kernels need of a GPU's vendor. NVIDIA is here as the stand-in on which they are timed.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

#ifdef __HIP__
#include <hip/hip_runtime.h>

#include "archs.h"
#else
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif

#define DS_INLINE __device__ __forceinline__

namespace ds_rocm_compat::platform {

constexpr int kWarp = 32;  // a whole wave on RDNA, half of one on CDNA

#ifdef __HIP__

using Bytes16 = uint32_t __attribute__((ext_vector_type(4)));

DS_INLINE Bytes16 load_once(const Bytes16* address) { return __builtin_nontemporal_load(address); }
template <typename T> DS_INLINE T shuffle_xor(T value, int distance) { return __shfl_xor(value, distance); }
DS_INLINE float reciprocal(float value) { return __builtin_amdgcn_rcpf(value); }  // within 1 ulp
DS_INLINE float power_of_two(float value) { return __builtin_amdgcn_exp2f(value); }
DS_INLINE float half_to_float(uint16_t bits) { return __builtin_bit_cast(_Float16, bits); }
DS_INLINE uint16_t float_to_half(float value) { return __builtin_bit_cast(uint16_t, _Float16(value)); }
DS_INLINE float half_in_word(uint32_t word, bool upper) { return half_to_float(upper ? word >> 16 : word); }

// Adds the products of four pairs of signed bytes.
DS_INLINE int dot4(int a, int b, int sum)
{
#if defined(__GFX11__) || defined(__GFX12__)
    return __builtin_amdgcn_sudot4(true, a, true, b, sum, false);
#elif defined(__gfx90a__) || defined(__gfx942__) || defined(__gfx950__) || defined(__gfx1030__)
    return __builtin_amdgcn_sdot4(a, b, sum, false);
#else
    for (int bit = 0; bit < 32; bit += 8) sum += int8_t(a >> bit) * int8_t(b >> bit);
    return sum;
#endif
}

// For a pointer that was itself loaded, or is volatile. Without this, clang reads through it with the slower flat loads.
template <typename T> using InMemory = __attribute__((address_space(1))) T*;

inline void launch(const void* kernel, dim3 grid, int threads, void** arguments, size_t shared_bytes, void* stream)
{
    require_code_for_this_gpu();
    const hipError_t error = hipLaunchKernel(kernel, grid, threads, arguments, shared_bytes, hipStream_t(stream));
    if (error == hipSuccess) return;
    (void)hipGetLastError();  // or torch would take it for its own
    throw std::runtime_error(std::string("cannot launch a kernel: ") + hipGetErrorString(error));
}

inline int count_multiprocessors()
{
    int device = 0, count = 1;
    (void)hipGetDevice(&device), (void)hipDeviceGetAttribute(&count, hipDeviceAttributeMultiprocessorCount, device);
    return count;
}

#else

using Bytes16 = uint4;

DS_INLINE Bytes16 load_once(const Bytes16* address) { return __ldcs(address); }
template <typename T> DS_INLINE T shuffle_xor(T value, int distance) { return __shfl_xor_sync(~0u, value, distance); }
// These two are as short as on AMD, with no steps for subnormal results.
DS_INLINE float reciprocal(float value)
{
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
DS_INLINE float power_of_two(float value)
{
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}
DS_INLINE float half_to_float(uint16_t bits) { return __half2float(__ushort_as_half(bits)); }
DS_INLINE uint16_t float_to_half(float value) { return __half_as_ushort(__float2half(value)); }
DS_INLINE float half_in_word(uint32_t word, bool upper)
{
    const __half2 halves = reinterpret_cast<const __half2&>(word);
    return upper ? __high2float(halves) : __low2float(halves);
}
DS_INLINE int dot4(int a, int b, int sum) { return __dp4a(a, b, sum); }

template <typename T> using InMemory = T*;

inline void launch(const void* kernel, dim3 grid, int threads, void** arguments, size_t shared_bytes, void* stream)
{
    const cudaError_t error = cudaLaunchKernel(kernel, grid, threads, arguments, shared_bytes, cudaStream_t(stream));
    if (error == cudaSuccess) return;
    (void)cudaGetLastError();
    throw std::runtime_error(std::string("cannot launch a kernel: ") + cudaGetErrorString(error));
}

inline int count_multiprocessors()
{
    int device = 0, count = 1;
    cudaGetDevice(&device), cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device);
    return count;
}

#endif

template <typename... Arguments>
void launch(void (*kernel)(Arguments...), dim3 grid, int threads, size_t shared_bytes, void* stream, Arguments... given)
{
    void* arguments[] = {&given...};
    launch(reinterpret_cast<const void*>(kernel), grid, threads, arguments, shared_bytes, stream);
}

}  // namespace ds_rocm_compat::platform
