// Products with weights laid out [inputs, outputs], as GPT-2 has them.
#include "product.h"

namespace ds_rocm_compat::kernels {
namespace {

// A block sums a strip over all the inputs, so no sum crosses blocks. It is narrow, so that there are many.
constexpr int kStrip = 16;
constexpr int U = 4;  // loads in flight

// More texts take more registers, and a multiprocessor should hold two blocks.
template <int R> constexpr int kBlock = R == 1 ? 512 : 256;

// V elements to a load, for R texts.
template <typename W, int V, int R> __global__ __launch_bounds__(kBlock<R>, 2) void product_columns(Product p)
{
    constexpr int kThreads = kBlock<R>, kAcross = kStrip / V, kDown = kThreads / kAcross;
    __shared__ float partial[kThreads / kWarp][kAcross][R * V];
    const Linear& linear = p.linear;
    const int width = linear.inputs, outputs = linear.parts[0].outputs, across = threadIdx.x % kAcross;
    const W* columns = static_cast<const W*>(linear.parts[0].weight) + min(int(blockIdx.y) * kStrip + across * V, outputs - V);
    const W *gains = static_cast<const W*>(linear.norm.gain), *shifts = static_cast<const W*>(linear.norm.shift);
    Inputs<R> inputs(p, blockIdx.x * R);

    Pack<W, V> weights[U];
    Pack<W, 1> gain[U], shift[U] = {};
    float given[U][R];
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
    const Output output(p, text < R, blockIdx.x * R + text, blockIdx.y * kStrip + column);
    inputs.template measure<kThreads>(linear);

    float sums[R * V] = {};
    while (true) {
#pragma unroll
        for (int u = 0; u < U; u++) {
            if (start + u * kDown >= width) continue;
#pragma unroll
            for (int r = 0; r < R; r++) {
                const float x = gains ? inputs.normalised(r, given[u][r], gain[u][0], shift[u][0]) : given[u][r];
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
    output.finish(p, sum, 0);
}

template <typename W, int V, int R> void launch(const Product& p, Stream stream)
{
    const dim3 grid(ceil_div(p.batch, R), ceil_div(p.linear.outputs(), kStrip));
    platform::launch(product_columns<W, V, R>, grid, kBlock<R>, 0, stream, p);
}

}  // namespace

void multiply_inputs_first(const Product& p, Stream stream)
{
    dispatch(p.linear.type, [&](auto weight) {
        using W = decltype(weight);
        if (!loads_are_aligned(p.linear, p.linear.outputs())) launch<W, 1, 1>(p, stream);
        else if (p.batch == 1) launch<W, kPerLoad<W>, 1>(p, stream);
        else launch<W, kPerLoad<W>, kTexts>(p, stream);
    });
}

}  // namespace ds_rocm_compat::kernels
