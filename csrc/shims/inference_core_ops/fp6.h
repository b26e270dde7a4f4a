// The two FP6 entry points of inference_core_ops. Their kernels are NVIDIA assembly.
#pragma once

#include <torch/csrc/utils/pybind.h>

[[noreturn]] inline void refuse_fp6(const std::string& function)
{
    throw std::runtime_error(function +
                             ": DeepSpeed's FP6 kernels are NVIDIA assembly, and do not run on AMD GPUs. "
                             "Load the model without quantization_mode='wf6af16'.");
}

inline void cuda_wf6af16_linear(pybind11::args, pybind11::kwargs) { refuse_fp6("cuda_wf6af16_linear"); }
inline void preprocess_weight(pybind11::args, pybind11::kwargs) { refuse_fp6("preprocess_weight"); }
