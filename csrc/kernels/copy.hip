#include "copy.h"

#include "cells.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int64_t rows_of(const Copy& c) { return int64_t(c.sizes[0]) * c.sizes[1] * c.sizes[2] * c.sizes[3]; }

template <typename Unit> DS_INLINE void copy_unit(const Copy& c, const Cell& cell)
{
    const uint32_t matrix = uint32_t(cell.row) / c.sizes[3], outer = matrix / c.sizes[2];
    int row = uint32_t(cell.row) % c.sizes[3], column = cell.column;
    Unit unit = {};
    if (row < c.rows && column < c.columns) {
        if (c.picks) row = c.picks[cell.row], column = c.picks[int64_t(matrix) * c.sizes[3] + column];
        const int64_t start = outer / c.sizes[1] * c.strides[0] + outer % c.sizes[1] * c.strides[1] + matrix % c.sizes[2] * c.strides[2];
        unit = static_cast<const Unit*>(c.from)[start + row * c.strides[3] + column * c.strides[4]];
    }
    static_cast<Unit*>(c.to)[cell.row * c.sizes[4] + cell.column] = unit;
}

// The rows of each copy follow those of the one before.
template <typename Unit> __global__ __launch_bounds__(Cell::kThreads) void copy_units(Copies copies)
{
    Cell cell(copies.each[0].sizes[4]);
#pragma unroll
    for (const Copy& c : copies.each) {
        if (cell.row >= 0 && cell.row < rows_of(c)) copy_unit<Unit>(c, cell);
        cell.row -= rows_of(c);
    }
}

// Counts in units of 16 bytes, if nothing would be cut by that.
bool widen_units(Copies& copies)
{
    const int each = sizeof(platform::Bytes16) / copies.each[0].element_size;
    for (const Copy& c : copies.each) {
        const int64_t counts = c.sizes[4] | c.columns | c.strides[0] | c.strides[1] | c.strides[2] | c.strides[3];
        const bool is_cut = counts % each || (uintptr_t(c.from) | uintptr_t(c.to)) % sizeof(platform::Bytes16);
        if (rows_of(c) && (c.picks || c.strides[4] != 1 || is_cut)) return false;
    }
    for (Copy& c : copies.each) {
        c.sizes[4] /= each, c.columns /= each;
        for (int i = 0; i < 4; i++) c.strides[i] /= each;
    }
    return true;
}

}  // namespace

void launch(const Copies& given, Stream stream)
{
    Copies copies = given;
    const auto& [first, second, third] = copies.each;
    const auto kernel = widen_units(copies)       ? copy_units<platform::Bytes16>
                        : first.element_size == 1 ? copy_units<uint8_t>
                        : first.element_size == 2 ? copy_units<uint16_t>
                        : first.element_size == 4 ? copy_units<uint32_t>
                                                  : copy_units<uint64_t>;
    Cell::launch(kernel, rows_of(first) + rows_of(second) + rows_of(third), first.sizes[4], stream, copies);
}

}  // namespace ds_rocm_compat::kernels
