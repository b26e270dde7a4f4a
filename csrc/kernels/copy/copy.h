// Copies that reorder, pad, pick or sort, in one launch.
#pragma once

#include "../common/types.h"

namespace ds_rocm_compat::kernels {

// To a contiguous array of `sizes`. Its last two dimensions are a matrix, with zeros beyond `rows` and `columns`.
struct Copy {
    const void* from;
    void* to;
    int element_size, sizes[5];
    int64_t strides[5];
    int rows, columns;
};

// Up to three, with one element size and rows of one length.
struct Copies {
    Copy each[3];
};

// To contiguous square matrices. Each takes the next `kept` picks as its rows and as its columns, from the sources in turn.
struct Pick {
    const void* from;
    void* to;
    const int* picks;
    int element_size, matrices, sources, kept;
    int64_t strides[3];
};

void launch(const Copies& copies, Stream stream);
void launch(const Pick& pick, Stream stream);

// Calls `with` with an integer of an element's size.
template <typename With> void dispatch_unit(int size, With with)
{
    size == 1 ? with(uint8_t()) : size == 2 ? with(uint16_t()) : size == 4 ? with(uint32_t()) : with(uint64_t());
}

constexpr int kLongestSortedRow = 4096;
// Right for any values, and quick for those that are spread between 0 and `limit`.
void sort_rows(int* values, int64_t rows, int length, int64_t limit, Stream stream);

}  // namespace ds_rocm_compat::kernels
