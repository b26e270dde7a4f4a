// Norms and activations for the inference ops, on tensors that have been checked. Those that a call lacks are undefined.
#pragma once

#include "../kernels/elementwise/elementwise.h"
#include "call.h"

namespace ds_rocm_compat {

inline kernels::Rows rows_of(const Tensor& tensor)
{
    const int64_t width = tensor.size(-1);
    TORCH_CHECK(width <= INT32_MAX / 4, "rows of ", width, " elements are too long");
    return {type_of(tensor.scalar_type()), width ? tensor.numel() / width : 0, int(width)};
}

struct NormTensors {
    const Tensor &sum_output = kAbsent, &input, &residual = kAbsent, &bias = kAbsent, &gamma, &beta = kAbsent;
};

inline void run_norm(const Tensor& output, const NormTensors& t, float epsilon)
{
    launch(kernels::RowNorm{rows_of(t.input), data(output), data(t.sum_output), data(t.input), data(t.residual), data(t.bias),
                            data(t.gamma), data(t.beta), epsilon},
           stream());
}

inline void activate_in_place(const Tensor& values, const Tensor& bias, kernels::Activation activation)
{
    if (bias.defined() || activation != kernels::Activation::None)
        launch(kernels::Mix{rows_of(values), data(values), {{data(values)}}, {data(bias)}, activation}, stream());
}

inline void run_gate(const Tensor& output, const Tensor& input, const Tensor& bias, kernels::Activation activation, bool alternates)
{
    launch(kernels::Gate{rows_of(output), data(output), data(input), data(bias), activation, alternates}, stream());
}

// The tensor's shape, with rows of another width.
inline at::DimVector with_width(const Tensor& tensor, int64_t width)
{
    at::DimVector sizes(tensor.sizes());
    sizes.back() = width;
    return sizes;
}

}  // namespace ds_rocm_compat
