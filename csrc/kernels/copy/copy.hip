#include "copy.h"

#include "../common/cells.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int64_t rows_of(const Copy& c) { return int64_t(c.sizes[0]) * c.sizes[1] * c.sizes[2] * c.sizes[3]; }

// That a thread takes. Finding their row is most of the work for small ones.
template <typename Unit> constexpr int kUnitsEach = sizeof(Unit) < sizeof(platform::Bytes16) ? 4 : 1;

template <typename Unit> DS_INLINE void copy_part(const Copy& c, const Cell& cell, int apart)
{
    const uint32_t matrix = uint32_t(cell.row) / c.sizes[3], outer = matrix / c.sizes[2];
    const int row = uint32_t(cell.row) % c.sizes[3];
    const Unit* from = static_cast<const Unit*>(c.from) + outer / c.sizes[1] * c.strides[0] + outer % c.sizes[1] * c.strides[1] +
                       matrix % c.sizes[2] * c.strides[2] + row * c.strides[3];
    const int filled = row < c.rows ? c.columns : 0;
    Unit units[kUnitsEach<Unit>] = {};
#pragma unroll
    for (int i = 0, column = cell.column; i < kUnitsEach<Unit>; i++, column += apart)
        if (column < filled) units[i] = from[column * c.strides[4]];
#pragma unroll
    for (int i = 0, column = cell.column; i < kUnitsEach<Unit>; i++, column += apart)
        if (column < c.sizes[4]) static_cast<Unit*>(c.to)[cell.row * c.sizes[4] + column] = units[i];
}

// The rows of each copy follow those of the one before.
template <typename Unit> __global__ __launch_bounds__(Cell::kThreads) void copy_units(Copies copies)
{
    const int threads_in_row = ceil_div(copies.each[0].sizes[4], kUnitsEach<Unit>);
    Cell cell(threads_in_row);
#pragma unroll
    for (const Copy& c : copies.each) {
        if (cell.row >= 0 && cell.row < rows_of(c)) copy_part<Unit>(c, cell, threads_in_row);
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
        if (rows_of(c) && (c.strides[4] != 1 || is_cut)) return false;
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
    const auto with = [&](auto unit) {
        using Unit = decltype(unit);
        const Copy* c = copies.each;
        Cell::launch(copy_units<Unit>, rows_of(c[0]) + rows_of(c[1]) + rows_of(c[2]), ceil_div(c->sizes[4], kUnitsEach<Unit>), stream,
                     copies);
    };
    if (widen_units(copies)) with(platform::Bytes16());
    else dispatch_unit(copies.each[0].element_size, with);
}

}  // namespace ds_rocm_compat::kernels
