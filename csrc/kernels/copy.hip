#include "copy.h"

#include "cells.h"

namespace ds_rocm_compat::kernels {
namespace {

template <typename Unit> __global__ __launch_bounds__(Cell::kThreads) void copy_units(Copy c)
{
    const Cell cell(c.sizes[4]);
    if (cell.row >= int64_t(c.sizes[0]) * c.sizes[1] * c.sizes[2] * c.sizes[3]) return;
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

// Counts in units of 16 bytes, if nothing would be cut by that.
bool widen_units(Copy& c)
{
    const int each = sizeof(platform::Bytes16) / c.element_size;
    const int64_t counts = c.sizes[4] | c.columns | c.strides[0] | c.strides[1] | c.strides[2] | c.strides[3];
    if (c.picks || c.strides[4] != 1 || counts % each || (uintptr_t(c.from) | uintptr_t(c.to)) % sizeof(platform::Bytes16)) return false;
    c.sizes[4] /= each, c.columns /= each;
    for (int i = 0; i < 4; i++) c.strides[i] /= each;
    return true;
}

}  // namespace

void launch(const Copy& given, Stream stream)
{
    Copy c = given;
    const auto kernel = widen_units(c)        ? copy_units<platform::Bytes16>
                        : c.element_size == 1 ? copy_units<uint8_t>
                        : c.element_size == 2 ? copy_units<uint16_t>
                        : c.element_size == 4 ? copy_units<uint32_t>
                                              : copy_units<uint64_t>;
    Cell::launch(kernel, int64_t(c.sizes[0]) * c.sizes[1] * c.sizes[2] * c.sizes[3], c.sizes[4], stream, c);
}

}  // namespace ds_rocm_compat::kernels
