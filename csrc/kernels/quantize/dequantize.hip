#include "../common/cells.h"
#include "code_runs.h"

namespace ds_rocm_compat::kernels {
namespace {

template <typename T, int V> __global__ __launch_bounds__(Cell::kThreads) void decode_runs(Codes codes, int64_t groups, T* out)
{
    const Cell cell(codes.group_size / V);
    if (cell.row >= groups) return;
    // In fp32 a thread takes two short runs, far apart, so that a warp's stores leave no gaps.
    constexpr int N = V == 1 ? 1 : kPerLoad<T>, kParts = V / N;
    const int64_t first = cell.row * codes.group_size + int64_t(cell.column) * N, apart = codes.group_size / kParts;
    float values[kParts][N] = {};
#pragma unroll
    for (int part = 0; part < kParts; part++) add_decoded(codes, cell.row, first + part * apart, values[part]);
#pragma unroll
    for (int part = 0; part < kParts; part++) store(out + first + part * apart, values[part]);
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
