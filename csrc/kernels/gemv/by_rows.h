// Products with weights laid out [outputs, inputs], as torch.nn.Linear has them.
#pragma once

#include "ends.h"

namespace ds_rocm_compat::kernels::by_rows {

constexpr int kThreads = 128;
constexpr int kRows = 4;  // of the weights, for each team: one load of the inputs serves them all
constexpr int kEnoughBlocks = 4096;

template <int R> constexpr int kDepth = R == 1 ? 2 : 1;  // loads in flight, for each row

// A row of weights, read V at a time. `kStreams`: so much else is read before its next use that no cache should keep it.
template <typename W, int V, bool kNorm = true, bool kStreams = true> struct PlainRow {
    using Weights = Pack<W, V>;
    using Gain = W;
    static constexpr int kSize = V;
    static constexpr bool kHasNorm = kNorm;
    const W* data;

    DS_INLINE void point(const Linear& linear, const void* matrix, int row)
    {
        data = static_cast<const W*>(matrix) + int64_t(row) * linear.inputs;
    }
    template <bool kOnce> DS_INLINE void load(Weights& weights, int k) const { weights.template load<kOnce && kStreams>(data + k); }
    static DS_INLINE float scale(const Linear&, int) { return 1; }
};

// A team of warps takes kRows rows for R texts, whose inputs are of type X.
template <typename X, typename Row, int R> __global__ __launch_bounds__(kThreads) void product_rows(Product p, int team_size)
{
    using W = typename Row::Gain;
    constexpr int U = kDepth<R>, V = Row::kSize, S = V < kRun ? V : kRun;
    __shared__ float partial[kThreads / kWarp][R * kRows];
    const Linear& linear = p.linear;
    const int width = linear.inputs, member = threadIdx.x & (team_size - 1), stride = team_size * V;
    const int per_team = linear.gated ? kRows / 2 : kRows;
    const int first_output = (blockIdx.y * kThreads + threadIdx.x) / team_size * per_team;
    const W* gains = Row::kHasNorm ? static_cast<const W*>(linear.norm.gain) : nullptr;
    const W* shifts = Row::kHasNorm ? static_cast<const W*>(linear.norm.shift) : nullptr;
    Row rows[kRows];
#pragma unroll
    for (int o = 0; o < kRows; o++) {
        const int output = min(first_output + (linear.gated ? o % (kRows / 2) : o), linear.outputs() - 1);
        const Place place = linear.gated ? Place{o / (kRows / 2), output} : place_of(linear, output);
        const void* matrix = place.pick(linear.parts[0].weight, linear.parts[1].weight, linear.parts[2].weight);
        rows[o].point(linear, matrix, place.row);
    }

    typename Row::Weights weights[U][kRows];
    Pack<W, S> gain[U], shift[U] = {};
    const auto fetch = [&](int start) {
#pragma unroll
        for (int u = 0; u < U; u++) {
            const int k = min(start + u * stride, width - V);
#pragma unroll
            for (int o = 0; o < kRows; o++) rows[o].template load<R == 1>(weights[u][o], k);
            if (gains) gain[u].load(gains + k);
            if (shifts) shift[u].load(shifts + k);
        }
    };
    int start = member * V;
    fetch(start);
    const int text = member / kRows, slot = member % kRows;
    const Output<> output(p, text < R && slot < per_team, blockIdx.x * R + text, first_output + slot);
    const float scale = output.exists ? Row::scale(linear, first_output + slot) : 0;
    Inputs<X, R> inputs(p, blockIdx.x * R);
    if (Row::kHasNorm) inputs.template measure<kThreads>(linear);

    float sums[R * kRows] = {};
    while (true) {
#pragma unroll
        for (int part = 0; part < U * V; part += S) {
            const int u = part / V, offset = part % V, k = start + u * stride;
            Pack<X, S> given[R];
#pragma unroll
            for (int r = 0; r < R; r++) given[r].load(inputs.rows[r] + min(k, width - V) + offset);
            float x[R][S];
#pragma unroll
            for (int i = 0; i < R * S; i++) x[i / S][i % S] = given[i / S][i % S];
            if (gains) {
#pragma unroll
                for (int i = 0; i < R * S; i++)
                    x[i / S][i % S] = inputs.normalised(i / S, x[i / S][i % S], gain[u][i % S] + linear.norm.gain_offset, shift[u][i % S]);
            }
#pragma unroll
            for (int i = 0; i < R * kRows; i++) {
                float sum = sums[i];
#pragma unroll
                for (int v = 0; v < S; v++) sum += weights[u][i % kRows][offset + v] * x[i / kRows][v];
                if (k < width) sums[i] = sum;
            }
        }
        if ((start += U * stride) >= width) break;
        fetch(start);
    }

    const int warp = threadIdx.x / kWarp;
    warp_sums<1>(sums, partial[warp]);
    __syncthreads();
    if (!output.exists) return;
    float sum = 0, second_sum = 0;
    for (int i = warp; i < warp + team_size / kWarp; i++) sum += partial[i][member], second_sum += partial[i][member ^ kRows / 2];
    output.finish(p, {sum * scale}, {second_sum});
}

template <typename X, typename Row, int R> void launch(const Product& p, Stream stream)
{
    const int teams = ceil_div(p.linear.outputs(), p.linear.gated ? kRows / 2 : kRows), chunks = ceil_div(p.batch, R);
    // Small teams have less to sum up, but a small matrix needs large ones to keep the GPU busy.
    int team_size = kWarp;
    const auto blocks = [&] { return ceil_div(teams, kThreads / team_size); };
    while (team_size < kThreads && team_size * Row::kSize * kDepth<R> < p.linear.inputs && blocks() * chunks * R < kEnoughBlocks)
        team_size *= 2;
    platform::launch(product_rows<X, Row, R>, dim3(chunks, blocks()), kThreads, 0, stream, p, team_size);
}

}  // namespace ds_rocm_compat::kernels::by_rows
