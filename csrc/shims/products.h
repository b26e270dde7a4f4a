// Matrix products for the inference ops, on tensors that have been checked.
#pragma once

#include "../kernels/gemv/gemv.h"
#include "blas.h"
#include "rows.h"

namespace ds_rocm_compat {

// Our kernels read the weights once for every four rows. Past this much work, the matrix cores make up for BLAS's longer call.
constexpr int64_t kMostRowsByKernel = 4, kMostWorkByKernel = 20 << 20;

// output = activation(input . weight + bias), where the weight is [outputs, inputs] if `transposed`. The rows are contiguous.
inline void multiply(const Tensor& output, const Tensor& input, const Tensor& weight, bool transposed, const Tensor& bias = {},
                     kernels::Activation activation = kernels::Activation::None)
{
    const int64_t inputs = weight.size(transposed), outputs = weight.size(!transposed), rows = rows_of(output).count;
    if (!rows) return;
    const bool in_runs = weight.is_contiguous() && is_aligned(weight) && weight.size(1) * weight.element_size() % kVectorBytes == 0;
    // Several rows, or the narrow strips of an [inputs, outputs] weight, waste some bandwidth, which shows once it is large.
    const int64_t work = rows > kMostRowsByKernel ? rows * weight.numel() : transposed && rows == 1 ? 0 : weight.numel() * 3 / 2;
    if (in_runs && inputs && outputs < 1 << 18 && work <= kMostWorkByKernel) {
        kernels::Product p{{type_of(weight.scalar_type())}, int(rows), data(input), nullptr, false, array(output)};
        p.linear.parts[0] = {data(weight), data(bias), int(outputs)};
        p.linear.inputs = inputs, p.linear.inputs_first = !transposed, p.linear.activation = activation;
        return kernels::multiply_typed(p, stream());
    }
    multiply_matrices(output, {input}, {weight, transposed}, {rows, inputs, outputs});
    activate_in_place(output, bias, activation);
}

}  // namespace ds_rocm_compat
