// Included first in every file of a GPU op.
#pragma once

#include <hip/hip_runtime.h>
#include <hip/hip_fp16.h>

#include <stdexcept>
#include <string>

#include "archs.h"
#include "bf16.h"

namespace ds_rocm_compat {

// `__half_raw{0x7C00}` converts the value in HIP, and HIP 6.0 and 6.1 have no raw bf16 type.
__host__ __device__ inline __half half_from_bits(uint16_t bits) { return __half_raw{__builtin_bit_cast(_Float16, bits)}; }
__host__ __device__ inline __hip_bfloat16 bfloat16_from_bits(uint16_t bits) { return __builtin_bit_cast(__hip_bfloat16, bits); }

inline void check_launch(const char* kernel)
{
    const hipError_t error = hipGetLastError();
    if (error != hipSuccess) throw std::runtime_error(std::string("cannot launch ") + kernel + ": " + hipGetErrorString(error));
}

}  // namespace ds_rocm_compat

// hipify turns every launch into this macro. DeepSpeed never asks whether one succeeded, and
// would return uninitialised memory.
#undef hipLaunchKernelGGL
#define hipLaunchKernelGGL(kernel, grid, block, shared_bytes, stream, ...)  \
    do {                                                                    \
        ds_rocm_compat::platform::require_code_for_this_gpu(); \
        (void)hipGetLastError();                                            \
        kernel<<<(grid), (block), (shared_bytes), (stream)>>>(__VA_ARGS__); \
        ds_rocm_compat::check_launch(#kernel);                              \
    } while (0)
