// What the ops' bindings use of <torch/extension.h>, which takes three times as long to compile.
#pragma once

#include <torch/csrc/utils/pybind.h>
#include <torch/version.h>

#include "torch_ops.h"

// Parts of <ATen/Functions.h> and <torch/types.h>, which therefore cannot be included as well.
namespace at {
inline int64_t numel(const Tensor& tensor) { return tensor.numel(); }
}  // namespace at

namespace torch {
using namespace at;
constexpr auto kFloat16 = at::kHalf, kFloat32 = at::kFloat;
}  // namespace torch
