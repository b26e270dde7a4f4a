// HIP ends the process at a launch on a GPU that the library has no code for, so we look first.
#pragma once

#include <hip/hip_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

// A bit for each such GPU. build/pipeline.py sets it when it loads the library.
extern "C" {
[[gnu::weak, gnu::used, gnu::visibility("protected")]] uint64_t ds_rocm_compat_gpus_without_code = 0;
}

namespace ds_rocm_compat::platform {

static inline void require_code_for_this_gpu()
{
    int device = 0;
    if (!ds_rocm_compat_gpus_without_code || hipGetDevice(&device) != hipSuccess) return;
    if (device < 64 && ds_rocm_compat_gpus_without_code >> device & 1)
        throw std::runtime_error("The op was built for another GPU than cuda:" + std::to_string(device) + ". Run `ds-rocm-compat doctor`");
}

}  // namespace ds_rocm_compat::platform
