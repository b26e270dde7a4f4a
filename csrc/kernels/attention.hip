// Attention for one new token of each text: an online softmax, split over lanes, warps and, for long texts, blocks.
#include "numbers.h"
#include "sums.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kSlice = kHeadAlignment;  // of a head, for each lane
constexpr int kDeepest = 4;  // keys in flight, for each lane
constexpr int kGroup = 4;  // query heads that share one read of their keys
constexpr int kMostSplits = 32, kEnoughBlocks = 512;
constexpr int kRoundsUnsplit = 5;  // fewer take less time than the launch that merges splits
constexpr float kLowest = -3e38f;  // finite, so that no difference of scores is NaN

// A softmax over some of the keys: its weighted values, then its highest score, then the total of its weights.
constexpr int share_size(int padded_size) { return padded_size + 2; }

struct Merged {
    float value = 0, highest = kLowest, total = 0;

    // Element i of `count` shares, `stride` apart.
    DS_INLINE Merged(const float* shares, int count, int stride, int padded_size, int i)
    {
#pragma unroll 8
        for (int s = 0; s < count; s++) highest = fmaxf(highest, shares[s * stride + padded_size]);
#pragma unroll 8
        for (int s = 0; s < count; s++) {
            const float* share = shares + s * stride;
            const float weight = __expf(share[padded_size] - highest);
            value += share[i] * weight, total += share[padded_size + 1] * weight;
        }
    }

    // A padding token may see no key at all.
    DS_INLINE float result() const { return total == 0 ? 0 : value / total; }
};

// Not yet compared with 0, so that nothing waits for the load.
DS_INLINE int64_t visibility(const Mask& mask, int text, int slot)
{
    if (!mask.data) return 1;
    const int64_t index = text * mask.batch_stride + mask.offset + slot;
    if (mask.element_size == 1) return static_cast<const uint8_t*>(mask.data)[index];
    return static_cast<const int64_t*>(mask.data)[index];
}

// One warp norms and rotates one head of the new token, and calls `put` with each element.
template <typename Put> DS_INLINE void prepare_head(const Attention& a, int text, const float* head, Norm norm, bool rotates, Put put)
{
    const int size = a.heads.size, half = size / 2, lane = threadIdx.x % kWarp;
    float scale = 1;
    if (norm.gain) {
        float squares = 0;
        for (int i = lane; i < size; i += kWarp) squares += head[i] * head[i];
        scale = rsqrtf(warp_sum(squares) / size + norm.epsilon);
    }
    const auto normed = [&](int i) { return norm.gain ? head[i] * scale * read(norm.gain, a.heads.norm_type, i) : head[i]; };
#pragma unroll 2
    for (int i = lane; i < a.heads.padded_size(); i += kWarp) {
        float value = i < size ? normed(i) : 0;
        if (rotates && i < size) {
            const int64_t angle = int64_t(text) * a.rotary.batch_stride + i;
            const float partner = normed(i < half ? i + half : i - half) * (i < half ? -1 : 1);
            value = value * read(a.rotary.cos, a.rotary.type, angle) + partner * read(a.rotary.sin, a.rotary.type, angle);
        }
        put(i, value);
    }
}

// A block takes one split of the keys of G query heads. `lanes` neighbouring threads take one key.
template <typename T, int G> __global__ __launch_bounds__(kThreads, 2) void attend_keys(Attention a, int lanes, int keys_in_split)
{
    constexpr int kDepth = G == 1 ? kDeepest : kDeepest / 2;
    extern __shared__ float shared[];
    const int padded = a.heads.padded_size(), group = a.heads.queries / a.heads.keys, chunks = ceil_div(group, G);
    float *fresh = shared, *shares = shared + (G + 2) * padded;  // the queries, the key and the value; a share for each warp
    const int text = blockIdx.x / (a.heads.keys * chunks), key_head = blockIdx.x / chunks % a.heads.keys;
    const int chunk = blockIdx.x % chunks, first_head = key_head * group + chunk * G, heads = min(G, group - chunk * G);
    const int warp = threadIdx.x / kWarp, teams = kThreads / lanes, team = threadIdx.x / lanes;
    const int slice = threadIdx.x % lanes * kSlice;
    const bool has_slice = slice < padded, has_new_token = blockIdx.y == gridDim.y - 1;
    const int64_t plane = (int64_t(text) * a.heads.keys + key_head) * a.cache.capacity * padded;
    T *keys = static_cast<T*>(a.cache.keys) + plane, *values = static_cast<T*>(a.cache.values) + plane;
    int start = a.cache.first + blockIdx.y * keys_in_split;
    const int end = min(start + keys_in_split, a.cache.last);

    Pack<T, kSlice> key[kDepth], value[kDepth];
    int64_t visible[kDepth];
    const auto fetch = [&] {
#pragma unroll
        for (int u = 0; u < kDepth; u++) {
            const int slot = start + u * teams + team;
            key[u] = value[u] = {};
            if (slot < end && has_slice) {
                key[u].load(keys + int64_t(slot) * padded + slice);
                value[u].load(values + int64_t(slot) * padded + slice);
            }
            visible[u] = slot < end ? visibility(a.mask, text, slot) : 0;
        }
    };
    fetch();
    const int64_t new_token_visible = visibility(a.mask, text, a.cache.last);

    if (warp < G + 2) {
        const bool is_query = warp < G, is_key = warp == G;
        const int head = is_query ? first_head + min(warp, heads - 1) : a.heads.queries + (warp - G) * a.heads.keys + key_head;
        const float* given = a.qkv + (int64_t(text) * (a.heads.queries + 2 * a.heads.keys) + head) * a.heads.size;
        Norm norm = {};
        norm.gain = is_query ? a.heads.query_norm.gain : is_key ? a.heads.key_norm.gain : nullptr;
        norm.epsilon = is_query ? a.heads.query_norm.epsilon : a.heads.key_norm.epsilon;
        T* slot = (is_key ? keys : values) + int64_t(a.cache.last) * padded;
        prepare_head(a, text, given, norm, a.rotary.cos && warp <= G, [&](int i, float element) {
            T stored;
            assign(stored, element);
            fresh[warp * padded + i] = is_query ? element * a.heads.scale : to_float(stored);
            if (!is_query && has_new_token && chunk == 0) slot[i] = stored;
        });
    }
    __syncthreads();

    // The new token starts the first team's softmax. Other blocks may be writing its slot, so it comes from `fresh`.
    const bool starts = has_new_token && team == 0 && new_token_visible;
    const auto fresh_element = [&](int row, int i) { return has_slice ? fresh[row * padded + slice + i] : 0; };
    float query[G][kSlice], sums[G][kSlice], highest[G], total[G];
#pragma unroll
    for (int g = 0; g < G; g++) {
        float score = 0;
#pragma unroll
        for (int i = 0; i < kSlice; i++) {
            query[g][i] = fresh_element(g, i);
            score += query[g][i] * fresh_element(G, i);
            sums[g][i] = starts ? fresh_element(G + 1, i) : 0;
        }
        for (int distance = 1; distance < lanes; distance *= 2) score += shuffle_xor(score, distance);
        highest[g] = starts ? score : kLowest, total[g] = starts;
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
            for (int u = 0; u < kDepth; u++) top = visible[u] ? fmaxf(top, scores[g][u]) : top;
            const float kept = __expf(highest[g] - top);
            highest[g] = top, total[g] *= kept;
#pragma unroll
            for (int i = 0; i < kSlice; i++) sums[g][i] *= kept;
#pragma unroll
            for (int u = 0; u < kDepth; u++) {
                const float weight = visible[u] ? __expf(scores[g][u] - top) : 0;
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
            const float top = fmaxf(highest[g], shuffle_xor(highest[g], distance)), kept = __expf(highest[g] - top);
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
        const int64_t head = int64_t(text) * a.heads.queries + first_head + g;
        const Merged merged(shares + g * kWarps * stride, kWarps, stride, padded, i);
        if (gridDim.y == 1) {
            a.out[head * a.heads.size + i] = merged.result();
            continue;
        }
        float* share = a.workspace + (head * gridDim.y + blockIdx.y) * stride;
        share[i] = merged.value;
        if (i == 0) share[padded] = merged.highest, share[padded + 1] = merged.total;
    }
}

__global__ __launch_bounds__(kLargestHead) void merge_splits(Attention a, int splits)
{
    const int padded = a.heads.padded_size(), stride = share_size(padded);
    const Merged merged(a.workspace + int64_t(blockIdx.x) * splits * stride, splits, stride, padded, threadIdx.x);
    a.out[int64_t(blockIdx.x) * a.heads.size + threadIdx.x] = merged.result();
}

int most_splits(const Heads& heads, int batch)
{
    const int splits = ceil_div(kEnoughBlocks, batch * heads.keys);
    return splits < kMostSplits ? splits : kMostSplits;
}

template <typename T, int G> void launch(const Attention& a, int lanes, int splits, int keys_in_split, Stream stream)
{
    const int padded = a.heads.padded_size();
    const dim3 grid(a.batch * a.heads.keys * ceil_div(a.heads.queries / a.heads.keys, G), splits);
    const size_t floats = (G + 2) * padded + G * kWarps * share_size(padded);
    platform::launch(attend_keys<T, G>, grid, kThreads, floats * sizeof(float), stream, a, lanes, keys_in_split);
    if (splits > 1) platform::launch(merge_splits, dim3(a.batch * a.heads.queries), a.heads.size, 0, stream, a, splits);
}

}  // namespace

int64_t workspace_floats(const Heads& heads, int batch)
{
    return int64_t(batch) * heads.queries * most_splits(heads, batch) * share_size(heads.padded_size());
}

void attend(const Attention& a, Stream stream)
{
    int lanes = 1;
    while (lanes * kSlice < a.heads.size) lanes *= 2;
    const int keys_in_round = kThreads / lanes * kDeepest, rounds = ceil_div(a.cache.last - a.cache.first, keys_in_round);
    const int rounds_in_split = rounds <= kRoundsUnsplit ? kRoundsUnsplit : ceil_div(rounds, most_splits(a.heads, a.batch));
    const int splits = rounds ? ceil_div(rounds, rounds_in_split) : 1;
    // While there are few blocks, each head had better have its own.
    const bool grouped = a.heads.queries > a.heads.keys && a.batch * a.heads.queries * splits > kEnoughBlocks / 2;
    dispatch(a.cache.type, [&](auto element) {
        using T = decltype(element);
        (grouped ? launch<T, kGroup> : launch<T, 1>)(a, lanes, splits, rounds_in_split * keys_in_round, stream);
    });
}

}  // namespace ds_rocm_compat::kernels
