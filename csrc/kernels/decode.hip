#include "cells.h"
#include "code_runs.h"

namespace ds_rocm_compat::kernels {
namespace {

template <typename T, int V> __global__ __launch_bounds__(Cell::kThreads) void decode_runs(Codes codes, int64_t groups, T* out)
{
    const Cell cell(codes.group_size / V);
    if (cell.row >= groups) return;
    const int64_t first = cell.row * codes.group_size + int64_t(cell.column) * V;
    float values[V] = {};
    add_decoded(codes, cell.row, first, values);
    store(out + first, values);
}

}  // namespace

void decode(const Codes& codes, int64_t groups, Array values, Stream stream)
{
    const int run = codes.group_size % kRun ? 1 : kRun;
    dispatch(values.type, [&](auto element) {
        using T = decltype(element);
        Cell::launch(run == 1 ? decode_runs<T, 1> : decode_runs<T, kRun>, groups, codes.group_size / run, stream, codes, groups,
                     static_cast<T*>(values.data));
    });
}

}  // namespace ds_rocm_compat::kernels
