// The small steps around a product whose sums a BLAS library does.
#include "../common/cells.h"
#include "ends.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kThreads = 512;

template <int N> DS_INLINE void normalise_row(const Product& p)
{
    const Linear& linear = p.linear;
    Inputs<float, 1> inputs(p, blockIdx.x);
    inputs.measure<kThreads>(linear);
    for (int k = threadIdx.x * N; k < linear.inputs; k += kThreads * N) {
        float values[N];
        inputs.read_normalised(linear, k, values);
        const int64_t index = int64_t(blockIdx.x) * linear.inputs + k;
        if (p.accumulate) {
            float residual[N];
            read(p.out, Type::Float32, index, residual);
#pragma unroll
            for (int i = 0; i < N; i++) values[i] += residual[i];
        }
        if (p.out) store(p.out + index, values);
        if (p.copy.data) write(p.copy, index, values);
    }
}

template <int N> DS_INLINE void complete_run(const Product& p, const Sums& sums, int64_t row, int column)
{
    const Linear& linear = p.linear;
    float first[N], second[N] = {};
    read(sums, linear, row, place_of(linear, column), first);
    if (linear.gated) read(sums, linear, row, Place{1, column}, second);
    Output<N>(p, true, row, column).finish(p, first, second);
}

template <int N> __global__ __launch_bounds__(kThreads) void normalise_rows(Product p) { normalise_row<N>(p); }

template <int N> __global__ __launch_bounds__(Cell::kThreads) void complete_rows(Product p, Sums sums)
{
    const Cell cell(p.linear.outputs() / N);
    if (cell.row < p.batch) complete_run<N>(p, sums, cell.row, cell.column * N);
}

__global__ __launch_bounds__(kThreads) void complete_and_normalise_rows(Product p, Sums sums, Product next)
{
    for (int k = threadIdx.x * kRun; k < next.linear.inputs; k += kThreads * kRun) complete_run<kRun>(p, sums, blockIdx.x, k);
    __syncthreads();
    normalise_row<kRun>(next);
}

bool normalises_in_runs(const Product& p)
{
    return p.linear.inputs % kRun == 0 && are_aligned(p.linear.norm.gain, p.linear.norm.shift, p.copy.data);
}

bool completes_in_runs(const Product& p) { return are_aligned(p.copy.data) && outputs_come_in_runs(p.linear); }

}  // namespace

void normalise(const Product& p, Stream stream)
{
    platform::launch(normalises_in_runs(p) ? normalise_rows<kRun> : normalise_rows<1>, dim3(p.batch), kThreads, 0, stream, p);
}

void complete(const Product& p, const Sums& sums, Stream stream)
{
    const bool in_runs = completes_in_runs(p);
    Cell::launch(in_runs ? complete_rows<kRun> : complete_rows<1>, p.batch, p.linear.outputs() / (in_runs ? kRun : 1), stream, p, sums);
}

void complete_and_normalise(const Product& p, const Sums& sums, const Product& next, Stream stream)
{
    if (completes_in_runs(p) && normalises_in_runs(next))
        return platform::launch(complete_and_normalise_rows, dim3(p.batch), kThreads, 0, stream, p, sums, next);
    complete(p, sums, stream), normalise(next, stream);
}

}  // namespace ds_rocm_compat::kernels
