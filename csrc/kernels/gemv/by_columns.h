// GEMVs with weights laid out [inputs, outputs], as GPT-2 has them. A block sums a strip of columns.
#pragma once

#include "ends.h"

namespace ds_rocm_compat::kernels::by_columns {

// With no workspace, no sum can cross blocks, so the strips are narrow to make many.
constexpr int kNarrowStrip = 16;
// With one, a strip is a cache line wide, and the inputs are split until there are enough blocks.
constexpr int kLineBytes = 128;
constexpr int kEnoughBlocks = 256;
constexpr int U = 4;  // loads in flight

// More sequences take more registers, and a multiprocessor should hold two blocks.
template <int R> constexpr int kBlock = R == 1 ? 512 : 256;

// The last block of a strip to come here gets the total of all their sums, added in a fixed order. No block waits.
template <int kThreads> DS_INLINE bool gather_splits(const Product& p, bool has_sum, float& sum)
{
    __shared__ bool is_last;
    const int strip = blockIdx.x * gridDim.y + blockIdx.y;
    volatile float* sums = p.workspace->sums + strip * gridDim.z * SplitWorkspace::kSumsOfBlock + threadIdx.x;
    if (has_sum) sums[blockIdx.z * SplitWorkspace::kSumsOfBlock] = sum;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        is_last = atomicAdd(p.workspace->arrivals + strip, 1) == int(gridDim.z) - 1;
        __threadfence();
        if (is_last) p.workspace->arrivals[strip] = 0;
    }
    __syncthreads();
    if (!is_last || !has_sum) return false;
    float each[SplitWorkspace::kMostSplits];
#pragma unroll
    for (unsigned i = 0; i < SplitWorkspace::kMostSplits; i++) each[i] = i < gridDim.z ? sums[i * SplitWorkspace::kSumsOfBlock] : 0;
    sum = 0;
#pragma unroll
    for (float value : each) sum += value;
    return true;
}

// V elements to a load, for R sequences from `first_sequence` on, whose inputs are of type X.
template <typename X, typename W, int V, int R, bool kHasNorm, int kStrip = kNarrowStrip>
DS_INLINE void sum_strip(const Product& p, int first_sequence)
{
    constexpr int kThreads = kBlock<R>, kAcross = kStrip / V, kDown = kThreads / kAcross;
    __shared__ float partial[kThreads / kWarp][kAcross][R * V];
    const Linear& linear = p.linear;
    const int width = linear.inputs, outputs = linear.parts[0].outputs, across = threadIdx.x % kAcross;
    const W* columns = static_cast<const W*>(linear.parts[0].weight) + min(int(blockIdx.y) * kStrip + across * V, outputs - V);
    const W* gains = kHasNorm ? static_cast<const W*>(linear.norm.gain) : nullptr;
    const W* shifts = kHasNorm ? static_cast<const W*>(linear.norm.shift) : nullptr;
    Inputs<X, R> inputs(p, first_sequence);
    // AMD's loads return in order, so the inputs, which are in a cache, go first.
    if (kHasNorm) inputs.fetch_first(linear);

    Pack<W, V> weights[U];
    Pack<W, 1> gain[U], shift[U] = {};
    X given[U][R];
    const auto fetch = [&](int start) {
#pragma unroll
        for (int u = 0; u < U; u++) {
            const int k = min(start + u * kDown, width - 1);
#pragma unroll
            for (int r = 0; r < R; r++) given[u][r] = inputs.rows[r][k];
            if (gains) gain[u].load(gains + k);
            if (shifts) shift[u].load(shifts + k);
        }
#pragma unroll
        for (int u = 0; u < U; u++) weights[u].load(columns + int64_t(min(start + u * kDown, width - 1)) * outputs);
    };
    int start = blockIdx.z * U * kDown + threadIdx.x / kAcross;
    fetch(start);
    const int sequence = threadIdx.x / kStrip, column = threadIdx.x % kStrip;
    const Output<> output(p, sequence < R, first_sequence + sequence, blockIdx.y * kStrip + column);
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
                for (int v = 0; v < V; v++) sums[r * V + v] = fmaf(weights[u][v], x, sums[r * V + v]);
            }
        }
        if ((start += gridDim.z * U * kDown) >= width) break;
        fetch(start);
    }

    warp_sums<kAcross>(sums, partial[threadIdx.x / kWarp][across]);
    __syncthreads();
    float sum = 0;
    if (output.exists) {
#pragma unroll
        for (int warp = 0; warp < kThreads / kWarp; warp++) sum += partial[warp][column / V][sequence * V + column % V];
    }
    const bool is_split = kStrip != kNarrowStrip && gridDim.z > 1;
    if (is_split ? gather_splits<kThreads>(p, output.exists, sum) : output.exists) output.finish(p, {sum}, {0});
}

template <typename X, typename W, int V, int R, bool kHasNorm, int kStrip>
__global__ __launch_bounds__(kBlock<R>, 2) void product_columns(Product p)
{
    sum_strip<X, W, V, R, kHasNorm, kStrip>(p, blockIdx.x * R);
}

template <typename X, typename W, int V, int R, bool kHasNorm = true> void launch_narrow(const Product& p, Stream stream)
{
    const dim3 grid(ceil_div(p.batch, R), ceil_div(p.linear.outputs(), kNarrowStrip));
    platform::launch(product_columns<X, W, V, R, kHasNorm, kNarrowStrip>, grid, kBlock<R>, 0, stream, p);
}

// Groups of sequences, strips, and splits of the inputs.
template <int R> dim3 wide_grid(const Product& p)
{
    static_assert(kEnoughBlocks <= SplitWorkspace::kMostBlocks && R * kLineBytes / 2 <= SplitWorkspace::kSumsOfBlock);
    constexpr int kInputsOfRound = U * kBlock<R> / (kLineBytes / sizeof(platform::Bytes16));
    const int chunks = ceil_div(p.batch, R), strips = ceil_div(p.linear.outputs() * size_of(p.linear.type), kLineBytes);
    const int most = std::min(ceil_div(p.linear.inputs, kInputsOfRound), int(SplitWorkspace::kMostSplits));
    return dim3(chunks, strips, std::clamp(kEnoughBlocks / (chunks * strips), 1, most));
}

template <typename W, int R> void launch_wide(const Product& p, Stream stream)
{
    platform::launch(product_columns<float, W, kPerLoad<W>, R, true, kLineBytes / sizeof(W)>, wide_grid<R>(p), kBlock<R>, 0, stream, p);
}

}  // namespace ds_rocm_compat::kernels::by_columns
