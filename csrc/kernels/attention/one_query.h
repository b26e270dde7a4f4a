// Attention for one query of each text: an online softmax, split over lanes, warps and, for long texts, blocks.
// A `Text` says where one text's keys lie and which of them it sees: see flat_text.h and paged.hip.
#pragma once

#include <algorithm>

#include "attention.h"
#include "../common/numbers.h"
#include "../common/sums.h"

namespace ds_rocm_compat::kernels::attention {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kBlocksAtOnce = 2;  // on a multiprocessor
constexpr int kSlice = kHeadAlignment;  // of a head, for each lane
constexpr int kDeepest = 4;  // keys in flight, for each lane
constexpr int kGroup = 4;  // query heads that share one read of their keys
constexpr int kRoundsUnsplit = 5;  // fewer take less time than the launch that merges splits
constexpr float kLowest = -3e38f;  // finite, so that no difference of scores is NaN

// Of a score less the highest. What is too small for a normal float becomes 0.
DS_INLINE float weight_of(float difference) { return platform::power_of_two(difference * 1.44269504f); }

template <int kMost> struct Merged {
    float value = 0, highest = kLowest, total = 0;

    // Element i of `count` shares, `stride` apart. All their loads are in flight at once.
    DS_INLINE Merged(const float* shares, int count, int stride, int padded_size, int i)
    {
        float values[kMost], highests[kMost], totals[kMost];
#pragma unroll
        for (int s = 0; s < kMost; s++) {
            const float* share = shares + min(s, count - 1) * stride;
            values[s] = share[i], highests[s] = share[padded_size], totals[s] = share[padded_size + 1];
        }
#pragma unroll
        for (float each : highests) highest = fmaxf(highest, each);
#pragma unroll
        for (int s = 0; s < kMost; s++) {
            const float weight = s < count ? weight_of(highests[s] - highest) : 0;
            value += values[s] * weight, total += totals[s] * weight;
        }
    }

    // A padding token may see no key at all.
    DS_INLINE float result() const { return total == 0 ? 0 : value / total; }
};

// A block takes one split of the keys of G query heads. `lanes` neighbouring threads take one key.
template <typename Text, int G>
__global__ __launch_bounds__(kThreads, kBlocksAtOnce) void attend_keys(typename Text::Call a, int lanes, int keys_in_split)
{
    using T = typename Text::Element;
    constexpr int kDepth = G == 1 ? kDeepest : kDeepest / 2;
    extern __shared__ float shared[];
    const int padded = a.heads.padded_size(), group = a.heads.queries / a.heads.keys, chunks = ceil_div(group, G);
    float *fresh = shared, *shares = shared + (G + 2) * padded;  // the queries, the key and the value; a share for each warp
    const int index = blockIdx.x / (a.heads.keys * chunks), key_head = blockIdx.x / chunks % a.heads.keys;
    const int chunk = blockIdx.x % chunks, first_head = key_head * group + chunk * G, heads = min(G, group - chunk * G);
    const int warp = threadIdx.x / kWarp, teams = kThreads / lanes, team = threadIdx.x / lanes;
    const int slice = threadIdx.x % lanes * kSlice;
    const bool has_slice = slice < padded, has_new_token = Text::kAppends && blockIdx.y == gridDim.y - 1;
    const Text text(a, index, key_head, first_head);
    if (!Text::kAppends) keys_in_split *= ceil_div(text.end - text.first, keys_in_split * gridDim.y);  // the host may lack the length
    int start = text.first + blockIdx.y * keys_in_split;
    const int end = min(start + keys_in_split, text.end);

    Pack<T, kSlice> key[kDepth], value[kDepth];
    typename Text::Sight sight[kDepth];
    const auto fetch = [&] {
#pragma unroll
        for (int u = 0; u < kDepth; u++) {
            const int slot = start + u * teams + team;
            key[u] = value[u] = {};
            if (slot < end && has_slice) {
                const int64_t offset = text.offset(a, slot) + slice;
                key[u].load(text.keys + offset);
                value[u].load(text.values + offset);
            }
            sight[u] = slot < end ? text.look(a, slot) : typename Text::Sight{};
        }
    };
    fetch();
    const auto new_sight = Text::kAppends ? text.look(a, text.end) : typename Text::Sight{};

    if (warp < G + 2 * has_new_token) {
        const bool is_query = warp < G, is_key = warp == G;
        const int head = is_query ? first_head + min(warp, heads - 1) : a.heads.queries + (warp - G) * a.heads.keys + key_head;
        text.prepare(a, head, is_query, is_key, [&](int i, float element) {
            T stored;
            assign(stored, element);
            fresh[warp * padded + i] = is_query ? element * a.heads.scale : to_float(stored);
            if (!is_query && has_new_token && chunk == 0 && text.stores_token)
                (is_key ? text.keys : text.values)[text.offset(a, text.end) + i] = stored;
        });
    }
    __syncthreads();

    // The new token starts the first team's softmax. Other blocks may be writing its slot, so it comes from `fresh`.
    const auto fresh_element = [&](int row, int i) { return has_slice ? fresh[row * padded + slice + i] : 0; };
    float query[G][kSlice], sums[G][kSlice] = {}, highest[G], total[G] = {};
#pragma unroll
    for (int g = 0; g < G; g++) {
        highest[g] = kLowest;
#pragma unroll
        for (int i = 0; i < kSlice; i++) query[g][i] = fresh_element(g, i);
        if (!has_new_token) continue;
        float score = 0;
#pragma unroll
        for (int i = 0; i < kSlice; i++) score += query[g][i] * fresh_element(G, i);
        for (int distance = 1; distance < lanes; distance *= 2) score += shuffle_xor(score, distance);
        score = text.logit(score, new_sight);
        const bool starts = has_new_token && team == 0 && !(score <= kLowest);
#pragma unroll
        for (int i = 0; i < kSlice; i++) sums[g][i] = starts ? fresh_element(G + 1, i) : 0;
        if (starts) highest[g] = score, total[g] = 1;
    }

    while (true) {
        float scores[G][kDepth] = {};
#pragma unroll
        for (int n = 0; n < G * kDepth; n++) {
#pragma unroll
            for (int i = 0; i < kSlice; i++) scores[n % G][n / G] += query[n % G][i] * key[n / G][i];
        }
#pragma unroll 1
        for (int distance = 1; distance < lanes; distance *= 2) {
#pragma unroll
            for (int n = 0; n < G * kDepth; n++) scores[n % G][n / G] += shuffle_xor(scores[n % G][n / G], distance);
        }
#pragma unroll
        for (int g = 0; g < G; g++) {
            float top = highest[g];
#pragma unroll
            for (int u = 0; u < kDepth; u++) top = fmaxf(top, scores[g][u] = text.logit(scores[g][u], sight[u]));
            const float kept = weight_of(highest[g] - top);
            highest[g] = top, total[g] *= kept;
#pragma unroll
            for (int i = 0; i < kSlice; i++) sums[g][i] *= kept;
#pragma unroll
            for (int u = 0; u < kDepth; u++) {
                const float weight = weight_of(scores[g][u] - top);
                total[g] += weight;
#pragma unroll
                for (int i = 0; i < kSlice; i++) sums[g][i] += weight * value[u][i];
            }
        }
        if ((start += kDepth * teams) >= end) break;
        fetch();
    }

#pragma unroll 1
    for (int distance = lanes; distance < kWarp; distance *= 2) {
#pragma unroll
        for (int g = 0; g < G; g++) {
            const float top = fmaxf(highest[g], shuffle_xor(highest[g], distance)), kept = weight_of(highest[g] - top);
            highest[g] = top, total[g] = total[g] * kept + shuffle_xor(total[g] * kept, distance);
#pragma unroll
            for (int i = 0; i < kSlice; i++) sums[g][i] = sums[g][i] * kept + shuffle_xor(sums[g][i] * kept, distance);
        }
    }
    const int stride = share_size(padded);
    if (threadIdx.x % kWarp < lanes && has_slice) {
#pragma unroll
        for (int g = 0; g < G; g++) {
            float* share = shares + (g * kWarps + warp) * stride;
#pragma unroll
            for (int i = 0; i < kSlice; i++) share[slice + i] = sums[g][i];
            if (slice == 0) share[padded] = highest[g], share[padded + 1] = total[g];
        }
    }
    __syncthreads();

    for (int n = threadIdx.x; n < heads * a.heads.size; n += kThreads) {
        const int g = n / a.heads.size, i = n % a.heads.size;
        const int64_t head = int64_t(index) * a.heads.queries + first_head + g;
        const Merged<kWarps> merged(shares + g * kWarps * stride, kWarps, stride, padded, i);
        if (gridDim.y == 1) {
            Text::write(a, index, (first_head + g) * a.heads.size + i, merged.result());
            continue;
        }
        float* share = a.workspace + (head * gridDim.y + blockIdx.y) * stride;
        share[i] = merged.value;
        if (i == 0) share[padded] = merged.highest, share[padded + 1] = merged.total;
    }
}

// A block takes a warp's width of one head. Each warp merges a few splits, and the first then merges theirs.
template <typename Text> __global__ __launch_bounds__(kThreads) void merge_splits(typename Text::Call a, int splits)
{
    constexpr int kEach = kMostSplits / kWarps;
    __shared__ float shares[kWarps][share_size(kWarp)];
    const int padded = a.heads.padded_size(), stride = share_size(padded);
    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, i = blockIdx.y * kWarp + lane;
    if (const int first = warp * kEach; first < splits) {
        const float* own = a.workspace + (int64_t(blockIdx.x) * splits + first) * stride;
        const Merged<kEach> merged(own, min(kEach, splits - first), stride, padded, min(i, a.heads.size - 1));
        shares[warp][lane] = merged.value;
        if (lane == 0) shares[warp][kWarp] = merged.highest, shares[warp][kWarp + 1] = merged.total;
    }
    __syncthreads();
    if (warp || i >= a.heads.size) return;
    const Merged<kWarps> merged(shares[0], ceil_div(splits, kEach), share_size(kWarp), kWarp, lane);
    Text::write(a, blockIdx.x / a.heads.queries, blockIdx.x % a.heads.queries * a.heads.size + i, merged.result());
}

// How the keys are shared out among threads and blocks.
struct Plan {
    int lanes = 1, splits, keys_in_split;

    // With no `count` of keys, there are as many splits as fill the GPU.
    Plan(const Heads& heads, int batch, int count = -1, int most = kMostSplits)
    {
        while (lanes * kSlice < heads.size) lanes *= 2;
        splits = std::clamp(most, 1, most_splits(heads, batch)), keys_in_split = kThreads / lanes * kDeepest;
        if (count < 0) return;
        const int rounds = ceil_div(count, keys_in_split),
                  rounds_in_split = rounds <= kRoundsUnsplit ? kRoundsUnsplit : ceil_div(rounds, splits);
        splits = rounds ? ceil_div(rounds, rounds_in_split) : 1, keys_in_split *= rounds_in_split;
    }

    // While there are few blocks, each head had better have its own.
    bool groups(const Heads& heads, int batch) const
    {
        return heads.queries > heads.keys && batch * heads.queries * splits > kEnoughBlocks / 2;
    }
};

template <typename Text, int G> void launch(const typename Text::Call& a, const Plan& plan, Stream stream)
{
    const int padded = a.heads.padded_size();
    const dim3 grid(a.batch * a.heads.keys * ceil_div(a.heads.queries / a.heads.keys, G), plan.splits);
    const size_t floats = (G + 2) * padded + G * kWarps * share_size(padded);
    platform::launch(attend_keys<Text, G>, grid, kThreads, floats * sizeof(float), stream, a, plan.lanes, plan.keys_in_split);
    if (plan.splits > 1)
        platform::launch(merge_splits<Text>, dim3(a.batch * a.heads.queries, ceil_div(a.heads.size, kWarp)), kThreads, 0, stream, a,
                         plan.splits);
}

}  // namespace ds_rocm_compat::kernels::attention
