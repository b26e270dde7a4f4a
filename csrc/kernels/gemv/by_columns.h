// GEMVs with weights laid out [inputs, outputs], as GPT-2 has them. A block sums a strip of columns.
#pragma once

#include <algorithm>

#include "ends.h"

namespace ds_rocm_compat::kernels::by_columns {

// With no workspace, no sum can cross blocks, so the strips are narrow to make many.
constexpr int kNarrowStrip = 16;
// With one, a strip is a cache line wide, and the inputs are split until each multiprocessor has two blocks.
constexpr int kLineBytes = 128;
constexpr int kFewestInSplit = 256, kFewestBlocks = 128;

// The threads of a block, and each one's loads in flight. Narrow strips have few blocks, which are large if the registers allow it.
template <int R, int kStrip = kNarrowStrip> constexpr int kBlock = kStrip == kNarrowStrip && R == 1 ? 512 : 256;
template <int kStrip> constexpr int kDepth = kStrip == kNarrowStrip ? 4 : 8;

// The last block of a strip to come here gets the total of all their sums, added in a fixed order. No block waits.
template <int kThreads> DS_INLINE bool gather_splits(const Product& p, bool has_sum, float& sum)
{
    __shared__ bool is_last;
    const int strip = blockIdx.x * gridDim.y + blockIdx.y;
    const auto sums =
        platform::InMemory<volatile float>(p.workspace->sums + strip * gridDim.z * SplitWorkspace::kSumsOfBlock + threadIdx.x);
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
    constexpr int kThreads = kBlock<R, kStrip>, kAcross = kStrip / V, kDown = kThreads / kAcross, U = kDepth<kStrip>;
    constexpr int kRound = U * kDown, kStaged = ceil_div(kRound, kThreads);
    __shared__ float staged[2][kStaged * kThreads][R] __attribute__((aligned(16)));  // the normed inputs of this round, and of the last
    __shared__ float partial[kThreads / kWarp][kAcross][R * V];
    const Linear& linear = p.linear;
    const int width = linear.inputs, outputs = linear.parts[0].outputs, across = threadIdx.x % kAcross, down = threadIdx.x / kAcross;
    const int split = kStrip == kNarrowStrip ? width : ceil_div(width, gridDim.z * kDown) * kDown;
    int start = blockIdx.z * split;
    const int end = min(start + split, width);
    const W* columns = static_cast<const W*>(linear.parts[0].weight) + min(int(blockIdx.y) * kStrip + across * V, outputs - V);
    const W* gains = kHasNorm ? static_cast<const W*>(linear.norm.gain) : nullptr;
    const W* shifts = kHasNorm ? static_cast<const W*>(linear.norm.shift) : nullptr;
    Inputs<X, R> inputs(p, first_sequence);

    X given[kStaged][R];
    Pack<W, 1> gain[kStaged], shift[kStaged] = {};
    Pack<W, V> weights[U];
    // AMD's loads return in order, so the inputs, which are in a cache, go first.
    const auto fetch = [&] {
#pragma unroll
        for (int s = 0; s < kStaged; s++) {
            const int k = min(start + s * kThreads + int(threadIdx.x), width - 1);
#pragma unroll
            for (int r = 0; r < R; r++) given[s][r] = inputs.rows[r][k];
            if (gains) gain[s].load(gains + k);
            if (shifts) shift[s].load(shifts + k);
        }
#pragma unroll
        for (int u = 0; u < U; u++) {
            weights[u] = {};
            if (const int k = start + u * kDown + down; k < end) weights[u].load(columns + int64_t(k) * outputs);
        }
    };
    if (kHasNorm) inputs.template measure<kThreads>(linear);
    fetch();
    const int sequence = threadIdx.x / kStrip, column = threadIdx.x % kStrip;
    const Output<> output(p, sequence < R, first_sequence + sequence, blockIdx.y * kStrip + column);

    float sums[R * V] = {};
    for (int turn = 0;; turn ^= 1) {
#pragma unroll
        for (int i = 0; i < kStaged * R; i++) {
            const int s = i / R, r = i % R;
            const float x = to_float(given[s][r]);
            staged[turn][s * kThreads + threadIdx.x][r] = gains ? inputs.normalised(r, x, gain[s][0], shift[s][0]) : x;
        }
        __syncthreads();
#pragma unroll
        for (int u = 0; u < U; u++) {
#pragma unroll
            for (int i = 0; i < R * V; i++) sums[i] = fmaf(weights[u][i % V], staged[turn][u * kDown + down][i / V], sums[i]);
        }
        if ((start += kRound) >= end) break;
        fetch();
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
__global__ __launch_bounds__((kBlock<R, kStrip>)) void product_columns(Product p)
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
    static_assert(R * kLineBytes / 2 <= SplitWorkspace::kSumsOfBlock);
    static const int blocks = std::clamp(2 * platform::count_multiprocessors(), kFewestBlocks, int(SplitWorkspace::kMostBlocks));
    const int chunks = ceil_div(p.batch, R), strips = ceil_div(p.linear.outputs() * size_of(p.linear.type), kLineBytes);
    const int most = std::min(ceil_div(p.linear.inputs, kFewestInSplit), int(SplitWorkspace::kMostSplits));
    return dim3(chunks, strips, std::clamp(blocks / (chunks * strips), 1, most));
}

template <typename W, int R> void launch_wide(const Product& p, Stream stream)
{
    constexpr int kStrip = kLineBytes / sizeof(W);
    platform::launch(product_columns<float, W, kPerLoad<W>, R, true, kStrip>, wide_grid<R>(p), kBlock<R, kStrip>, 0, stream, p);
}

}  // namespace ds_rocm_compat::kernels::by_columns
