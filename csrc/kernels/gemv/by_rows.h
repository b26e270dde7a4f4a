// GEMVs with weights laid out [outputs, inputs], as torch.nn.Linear has them.
#pragma once

#include "ends.h"

namespace ds_rocm_compat::kernels::by_rows {

constexpr int kFewestThreads = 64;  // a wave on CDNA
constexpr int kMostThreads = 256;
constexpr int kTallestGrid = 65535;

// In a launch. Several sequences have many sums to add up at the end, so each of their threads should get more of a row.
template <int R> constexpr int kEnoughThreads = R == 1 ? 1 << 21 : 1 << 16;

// A row of weights, read V at a time. `kStreams`: so much else is read before its next use that no cache should keep it.
template <typename W, int V, bool kNorm = true, bool kStreams = true> struct PlainRow {
    using Weights = Pack<W, V>;
    using Gain = W;
    static constexpr int kSize = V;
    static constexpr bool kHasNorm = kNorm;
    // The rows that a block takes. One load of the inputs serves them all, and several sequences have more inputs.
    template <int R> static constexpr int kRows = R == 1 ? 4 : 8;
    template <int R> static constexpr int kEnoughThreads = by_rows::kEnoughThreads<R>;
    const W* data;

    DS_INLINE void point(const Linear& linear, const Matrix& matrix, int row)
    {
        data = static_cast<const W*>(matrix.weight) + int64_t(row) * linear.inputs;
    }
    template <bool kOnce> DS_INLINE void load(Weights& weights, unsigned k) const
    {
        weights.template load<kOnce && kStreams>(advanced(data, k));
    }
    static DS_INLINE float scale(const Linear&, int) { return 1; }
};

// The neighbouring outputs that a block computes. They lie in one part, or with a gate in the same rows of two.
template <int kRows> struct Tile {
    int part = 0, first_row, first_output, size, count;

    DS_INLINE Tile(const Linear& linear, int index) : size(linear.gated ? kRows / 2 : kRows)
    {
        const int first = linear.parts[0].outputs, second = linear.parts[1].outputs;
        const int in_first = ceil_div(first, kRows), in_second = ceil_div(second, kRows);
        if (!linear.gated) part = (index >= in_first) + (index >= in_first + in_second);
        const Place place{part};
        first_row = (index - place.pick(0, in_first, in_first + in_second)) * size;
        first_output = first_row + place.pick(0, first, first + second);
        count = min(size, place.pick(first, second, linear.parts[2].outputs) - first_row);
    }

    static int count_in(const Linear& linear)
    {
        if (linear.gated) return ceil_div(linear.outputs(), kRows / 2);
        int tiles = 0;
        for (const Matrix& part : linear.parts) tiles += ceil_div(part.outputs, kRows);
        return tiles;
    }
};

// A thread's inputs of R sequences, of type X, beside one load of each row. It applies an RMS norm's gains, and sums the squares.
template <typename X, typename Row, int R> struct Operand {
    using W = typename Row::Gain;
    static constexpr int V = Row::kSize, S = V < kRun ? V : kRun;
    const Inputs<X, R> inputs;
    const W* gains;
    const float gain_offset;
    Pack<X, S> given[R];
    Pack<W, S> gain;

    DS_INLINE Operand(const Product& p, int first)
        : inputs(p, first),
          gains(Row::kHasNorm ? static_cast<const W*>(p.linear.norm.gain) : nullptr),
          gain_offset(p.linear.norm.gain_offset)
    {
    }

    DS_INLINE void fetch(unsigned k)
    {
#pragma unroll
        for (int r = 0; r < R; r++) given[r].load(advanced(inputs.rows[r], k));
        if (gains) gain.load(advanced(gains, k));
    }

    template <int kRows>
    DS_INLINE void add_products(const typename Row::Weights (&weights)[kRows], unsigned k, float (&sums)[R * kRows], float (&squares)[R])
    {
#pragma unroll
        for (int offset = 0; offset < V; offset += S) {
            if (offset) fetch(k + offset);
            float x[R][S];
#pragma unroll
            for (int i = 0; i < R * S; i++) x[i / S][i % S] = given[i / S][i % S];
            if (gains) {
#pragma unroll
                for (int i = 0; i < R * S; i++) {
                    float& value = x[i / S][i % S];
                    squares[i / S] = fmaf(value, value, squares[i / S]);
                    value *= gain[i % S] + gain_offset;
                }
            }
#pragma unroll
            for (int i = 0; i < kRows * S; i++) {
                const float weight = weights[i / S][offset + i % S];
#pragma unroll
                for (int r = 0; r < R; r++) sums[r * kRows + i / S] = fmaf(weight, x[r][i % S], sums[r * kRows + i / S]);
            }
        }
    }
};

// A block takes a tile for R sequences. An RMS norm only scales the sums, so that part of it comes last.
template <typename X, typename Row, int R> __global__ __launch_bounds__(kMostThreads) void product_rows(Product p)
{
    constexpr int V = Row::kSize, kRows = Row::template kRows<R>;
    __shared__ float partial[kMostThreads / kWarp][R * kRows + R];  // the sums, then the inputs' squares
    const Linear& linear = p.linear;
    const Tile<kRows> tile(linear, blockIdx.z * gridDim.y + blockIdx.y);
    if (tile.count <= 0) return;
    const unsigned width = linear.inputs, stride = blockDim.x * V;
    const bool has_norm = Row::kHasNorm && linear.norm.gain;
    const Matrix matrix = Place{tile.part}.matrix_in(linear);
    Row rows[kRows];
#pragma unroll
    for (int o = 0; o < kRows; o++) {
        const bool is_second = linear.gated && o >= kRows / 2;
        const int row = tile.first_row + min(is_second ? o - kRows / 2 : o, tile.count - 1);
        rows[o].point(linear, o < kRows / 2 ? matrix : Place{is_second ? 1 : tile.part}.matrix_in(linear), row);
    }

    Operand<X, Row, R> operand(p, blockIdx.x * R);
    typename Row::Weights weights[kRows];
    // AMD's loads return in order, so the inputs, which are in a cache, go first.
    const auto fetch = [&](unsigned k) {
        operand.fetch(k);
#pragma unroll
        for (int o = 0; o < kRows; o++) rows[o].template load<R == 1>(weights[o], k);
    };
    unsigned k = min(threadIdx.x * V, width - V);  // a thread past the row's end drops its sums
    fetch(k);
    const int sequence = threadIdx.x / kRows, slot = threadIdx.x % kRows;
    const Output<> output(p, sequence < R && slot < tile.count, blockIdx.x * R + sequence, tile.first_output + slot);
    float scale = output.exists ? Row::scale(linear, tile.first_output + slot) : 0;

    float sums[R * kRows] = {}, squares[R] = {};
    while (true) {
        operand.add_products(weights, k, sums, squares);
        if ((k += stride) >= width) break;
        fetch(k);
    }
    if (threadIdx.x * V >= width) clear(sums), clear(squares);

    warp_sums<1>(sums, partial[threadIdx.x / kWarp]);
    if (has_norm) warp_sums<1>(squares, partial[threadIdx.x / kWarp] + R * kRows);
    __syncthreads();
    if (!output.exists) return;
    float sum = 0, second_sum = 0, square_sum = 0;
    for (unsigned warp = 0; warp < blockDim.x / kWarp; warp++) {
        sum += partial[warp][threadIdx.x], second_sum += partial[warp][threadIdx.x ^ kRows / 2];
        if (has_norm) square_sum += partial[warp][R * kRows + sequence];
    }
    if (has_norm) scale *= rsqrtf(square_sum / width + linear.norm.epsilon);
    output.finish(p, {sum * scale}, {second_sum * scale});
}

// The norm must not be centred.
template <typename X, typename Row, int R> void launch(const Product& p, Stream stream)
{
    const int tiles = Tile<Row::template kRows<R>>::count_in(p.linear), chunks = ceil_div(p.batch, R);
    const int sheets = ceil_div(tiles, kTallestGrid), loads = ceil_div(p.linear.inputs, Row::kSize);
    int threads = kFewestThreads;
    while (threads < kMostThreads && threads < loads && 2 * int64_t(threads) * tiles * chunks <= Row::template kEnoughThreads<R>)
        threads *= 2;
    platform::launch(product_rows<X, Row, R>, dim3(chunks, ceil_div(tiles, sheets), sheets), threads, 0, stream, p);
}

}  // namespace ds_rocm_compat::kernels::by_rows
