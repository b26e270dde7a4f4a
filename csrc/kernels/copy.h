// Copies that reorder, pad or pick, in one launch.
#pragma once

#include "types.h"

namespace ds_rocm_compat::kernels {

// To a contiguous array of `sizes`. Its last two dimensions are a matrix, with zeros beyond `rows` and `columns`.
struct Copy {
    const void* from;
    void* to;
    int element_size, sizes[5];
    int64_t strides[5];
    int rows, columns;
    const int* picks;  // optional: for each matrix, the rows to take, which are also the columns
};

// Up to three, with one element size and rows of one length.
struct Copies {
    Copy each[3];
};

void launch(const Copies& copies, Stream stream);

constexpr int kLongestSortedRow = 4096;
void sort_rows(int* values, int64_t rows, int length, Stream stream);

}  // namespace ds_rocm_compat::kernels
