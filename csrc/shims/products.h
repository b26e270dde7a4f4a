// Matrix products for the inference ops, on tensors that have been checked.
#pragma once

#include "../kernels/kernels.h"
#include "rows.h"

namespace ds_rocm_compat {

// Our kernels read the weights once for every four rows. Past this much work, the matrix cores make up for torch's longer call.
constexpr int64_t kMostRowsByKernel = 4, kMostWorkByKernel = 24 << 20;

// output = activation(input . weight + bias), where the weight is [outputs, inputs] if `transposed`. The rows are contiguous.
inline void multiply(const Tensor& output, const Tensor& input, const Tensor& weight, bool transposed, const Tensor& bias = {},
                     kernels::Activation activation = kernels::Activation::None)
{
    const int64_t inputs = weight.size(transposed), outputs = weight.size(!transposed), rows = rows_of(output).count;
    if (!rows) return;
    const bool in_runs = weight.is_contiguous() && is_aligned(weight) && weight.size(1) * weight.element_size() % kVectorBytes == 0;
    if (in_runs && inputs && outputs < 1 << 18 && (rows <= kMostRowsByKernel || rows * weight.numel() <= kMostWorkByKernel)) {
        kernels::Product p{{type_of(weight.scalar_type())}, int(rows), data(input), nullptr, false, array(output)};
        p.linear.parts[0] = {data(weight), data(bias), int(outputs)};
        p.linear.inputs = inputs, p.linear.inputs_first = !transposed, p.linear.activation = activation;
        return kernels::multiply_typed(p, stream());
    }
    const auto as_matrix = [&](const Tensor& t, int64_t width) { return t.dim() == 2 ? t : view_of(t, {rows, width}, {width, 1}); };
    Tensor sums = as_matrix(output, outputs);
    at::mm_out(sums, as_matrix(input, inputs),
               transposed ? view_of(weight, {inputs, outputs}, {weight.stride(1), weight.stride(0)}) : weight);
    activate_in_place(output, bias, activation);
}

}  // namespace ds_rocm_compat
