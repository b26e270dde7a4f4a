// Products with weights laid out [inputs, outputs], as GPT-2 has them.
#pragma once

#include "ends.h"

namespace ds_rocm_compat::kernels::by_columns {

// A block sums a strip over all the inputs, so no sum crosses blocks. It is narrow, so that there are many.
constexpr int kStrip = 16;
constexpr int U = 4;  // loads in flight

// More texts take more registers, and a multiprocessor should hold two blocks.
template <int R> constexpr int kBlock = R == 1 ? 512 : 256;

// V elements to a load, for R texts from `first_text` on, whose inputs are of type X.
template <typename X, typename W, int V, int R, bool kHasNorm> DS_INLINE void sum_strip(const Product& p, int first_text)
{
    constexpr int kThreads = kBlock<R>, kAcross = kStrip / V, kDown = kThreads / kAcross;
    __shared__ float partial[kThreads / kWarp][kAcross][R * V];
    const Linear& linear = p.linear;
    const int width = linear.inputs, outputs = linear.parts[0].outputs, across = threadIdx.x % kAcross;
    const W* columns = static_cast<const W*>(linear.parts[0].weight) + min(int(blockIdx.y) * kStrip + across * V, outputs - V);
    const W* gains = kHasNorm ? static_cast<const W*>(linear.norm.gain) : nullptr;
    const W* shifts = kHasNorm ? static_cast<const W*>(linear.norm.shift) : nullptr;
    Inputs<X, R> inputs(p, first_text);

    Pack<W, V> weights[U];
    Pack<W, 1> gain[U], shift[U] = {};
    X given[U][R];
    const auto fetch = [&](int start) {
#pragma unroll
        for (int u = 0; u < U; u++) {
            const int k = min(start + u * kDown, width - 1);
            weights[u].load(columns + int64_t(k) * outputs);
            if (gains) gain[u].load(gains + k);
            if (shifts) shift[u].load(shifts + k);
#pragma unroll
            for (int r = 0; r < R; r++) given[u][r] = inputs.rows[r][k];
        }
    };
    int start = threadIdx.x / kAcross;
    fetch(start);
    const int text = threadIdx.x / kStrip, column = threadIdx.x % kStrip;
    const Output<> output(p, text < R, first_text + text, blockIdx.y * kStrip + column);
    if (kHasNorm) inputs.template measure<kThreads>(linear);

    float sums[R * V] = {};
    while (true) {
#pragma unroll
        for (int u = 0; u < U; u++) {
            if (start + u * kDown >= width) continue;
#pragma unroll
            for (int r = 0; r < R; r++) {
                const float x = gains ? inputs.normalised(r, to_float(given[u][r]), gain[u][0], shift[u][0]) : to_float(given[u][r]);
#pragma unroll
                for (int v = 0; v < V; v++) sums[r * V + v] += weights[u][v] * x;
            }
        }
        if ((start += U * kDown) >= width) break;
        fetch(start);
    }

    warp_sums<kAcross>(sums, partial[threadIdx.x / kWarp][across]);
    __syncthreads();
    if (!output.exists) return;
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < kThreads / kWarp; warp++) sum += partial[warp][column / V][text * V + column % V];
    output.finish(p, {sum}, {0});
}

template <typename X, typename W, int V, int R, bool kHasNorm> __global__ __launch_bounds__(kBlock<R>, 2) void product_columns(Product p)
{
    sum_strip<X, W, V, R, kHasNorm>(p, blockIdx.x * R);
}

template <typename X, typename W, int V, int R, bool kHasNorm = true> void launch(const Product& p, Stream stream)
{
    const dim3 grid(ceil_div(p.batch, R), ceil_div(p.linear.outputs(), kStrip));
    platform::launch(product_columns<X, W, V, R, kHasNorm>, grid, kBlock<R>, 0, stream, p);
}

}  // namespace ds_rocm_compat::kernels::by_columns
