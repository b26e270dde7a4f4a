// Products of whole matrices, on the matrix cores. torch knows the best library for each GPU, and keeps its workspace.
#pragma once

#include "call.h"

namespace ds_rocm_compat {

// A stack of matrices. Only a single one may have gaps.
struct Factor {
    const Tensor& tensor;
    bool transposed = false;

    // As [stacked, rows, columns], and without the first if it is 1.
    Tensor viewed(int64_t stacked, int64_t rows, int64_t columns) const
    {
        if (!tensor.is_contiguous()) return transposed ? tensor.t() : tensor;
        const int64_t sizes[] = {stacked, rows, columns};
        const int64_t strides[] = {rows * columns, transposed ? 1 : columns, transposed ? rows : 1};
        return view_of(tensor, at::IntArrayRef(sizes).slice(stacked == 1), at::IntArrayRef(strides).slice(stacked == 1));
    }
};

struct ProductShape {
    int64_t rows, inputs, outputs, stacked = 1;
};

// output = left . right. The output is contiguous.
inline void multiply_matrices(const Tensor& output, const Factor& left, const Factor& right, const ProductShape& s)
{
    Tensor sums = Factor{output}.viewed(s.stacked, s.rows, s.outputs);
    const Tensor first = left.viewed(s.stacked, s.rows, s.inputs), second = right.viewed(s.stacked, s.inputs, s.outputs);
    if (s.stacked == 1) at::mm_out(sums, first, second);
    else at::bmm_out(sums, first, second);
}

}  // namespace ds_rocm_compat
