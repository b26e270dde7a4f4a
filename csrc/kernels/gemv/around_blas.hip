// The small steps around the layers, and around a product whose sums a BLAS library does.
#include "../common/cells.h"
#include "ends.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kThreads = 256;

template <int N> __global__ __launch_bounds__(kThreads) void normalise_rows(Product p)
{
    const Linear& linear = p.linear;
    Inputs<float, 1> inputs(p, blockIdx.x);
    inputs.measure<kThreads>(linear);
    for (int k = threadIdx.x * N; k < linear.inputs; k += kThreads * N) {
        float values[N], gains[N], shifts[N] = {};
        read(inputs.rows[0], Type::Float32, k, values);
        if (linear.norm.gain) {
            read(linear.norm.gain, linear.type, k, gains);
            if (linear.norm.shift) read(linear.norm.shift, linear.type, k, shifts);
#pragma unroll
            for (int i = 0; i < N; i++) values[i] = inputs.normalised(0, values[i], gains[i] + linear.norm.gain_offset, shifts[i]);
        }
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

template <int N> __global__ __launch_bounds__(Cell::kThreads) void complete_rows(Product p, Sums sums)
{
    const Linear& linear = p.linear;
    const Cell cell(linear.outputs() / N);
    if (cell.row >= p.batch) return;
    float first[N], second[N] = {};
    read(sums, linear, cell.row, place_of(linear, cell.column * N), first);
    if (linear.gated) read(sums, linear, cell.row, Place{1, cell.column * N}, second);
    Output<N>(p, true, cell.row, cell.column * N).finish(p, first, second);
}

__global__ __launch_bounds__(kThreads) void widen_elements(Array from, float* to, int count)
{
    const int i = blockIdx.x * kThreads + threadIdx.x;
    if (i < count) to[i] = read(from.data, from.type, i);
}

}  // namespace

void normalise(const Product& p, Stream stream)
{
    const Linear& linear = p.linear;
    const bool in_runs = linear.inputs % kRun == 0 && are_aligned(linear.norm.gain, linear.norm.shift, p.copy.data);
    platform::launch(in_runs ? normalise_rows<kRun> : normalise_rows<1>, dim3(p.batch), kThreads, 0, stream, p);
}

void complete(const Product& p, const Sums& sums, Stream stream)
{
    const bool in_runs = are_aligned(p.copy.data) && outputs_come_in_runs(p.linear);
    Cell::launch(in_runs ? complete_rows<kRun> : complete_rows<1>, p.batch, p.linear.outputs() / (in_runs ? kRun : 1), stream, p, sums);
}

void widen(Array from, float* to, int count, Stream stream)
{
    platform::launch(widen_elements, dim3(ceil_div(count, kThreads)), kThreads, 0, stream, from, to, count);
}

}  // namespace ds_rocm_compat::kernels
