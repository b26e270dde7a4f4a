// What the ops' bindings use of <torch/extension.h>, which takes three times as long to compile.
#pragma once

#include <torch/csrc/utils/pybind.h>
#include <torch/version.h>

#include <condition_variable>
#include <iostream>
#include <thread>

#include "torch_ops.h"

// Parts of <torch/types.h>, which therefore cannot be included as well, and of <ATen/Functions.h>, which can.
namespace at {
template <typename = void> int64_t numel(const Tensor& tensor) { return tensor.numel(); }
}  // namespace at

namespace torch {
using namespace at;
constexpr auto kFloat16 = at::kHalf, kFloat32 = at::kFloat, kInt8 = at::kChar, kUInt8 = at::kByte;
}  // namespace torch
