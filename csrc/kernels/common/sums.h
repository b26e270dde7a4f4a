// Sums across the threads of a warp, or of a block.
#pragma once

#include "../../platform/gpu.h"

namespace ds_rocm_compat::kernels {

using platform::kWarp;
using platform::shuffle_xor;

DS_INLINE float warp_sum(float value)
{
#pragma unroll
    for (int distance = kWarp / 2; distance; distance /= 2) value += shuffle_xor(value, distance);
    return value;
}

// Sums N values over the lanes that are a multiple of kApart apart, into out[0] to out[N - 1].
// At each step a lane passes half of its values on, so this takes about N shuffles, and not 5 N.
template <int kApart, int N, int kDistance = kWarp / 2> DS_INLINE void warp_sums(const float (&values)[N], float* out, bool writes = true)
{
    if constexpr (kDistance < kApart) {
#pragma unroll
        for (int i = 0; i < N; i++)
            if (writes) out[i] = values[i];
    } else {
        const bool upper = threadIdx.x & kDistance;
        float kept[(N + 1) / 2];
#pragma unroll
        for (int i = 0; i < (N + 1) / 2; i++) {
            const float low = values[i], high = values[i + N / 2];
            kept[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, kDistance);
        }
        warp_sums<kApart, (N + 1) / 2, kDistance / 2>(kept, out + (upper ? N / 2 : 0), writes && (N > 1 || !upper));
    }
}

// Gives every thread the block's totals. Each use in a kernel needs a `partial` of its own.
template <int kWarps, int N> DS_INLINE void block_sums(float (&values)[N], float (&partial)[kWarps][N])
{
    warp_sums<1>(values, partial[threadIdx.x / kWarp]);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < N; i++) {
        values[i] = 0;
#pragma unroll
        for (int warp = 0; warp < kWarps; warp++) values[i] += partial[warp][i];
    }
}

// Gives every thread the merger of all their values. T is a struct of 32-bit fields with a `merge`.
template <typename T> DS_INLINE T across_block(T value)
{
    constexpr int kWords = sizeof(T) / sizeof(int), kMostWarps = 32;
    __shared__ int partial[kMostWarps][kWords];
    int words[kWords];
    const auto unpacked = [](const int* from) {
        T whole;
        __builtin_memcpy(&whole, from, sizeof(T));
        return whole;
    };
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
        __builtin_memcpy(words, &value, sizeof(T));
#pragma unroll
        for (int& word : words) word = shuffle_xor(word, distance);
        value.merge(unpacked(words));
    }
    __syncthreads();  // an earlier use may still be reading
    if (threadIdx.x % kWarp == 0) __builtin_memcpy(partial[threadIdx.x / kWarp], &value, sizeof(T));
    __syncthreads();
    value = unpacked(partial[0]);
#pragma unroll 7
    for (unsigned warp = 1; warp < blockDim.x / kWarp; warp++) value.merge(unpacked(partial[warp]));
    return value;
}

// A team of threads, a power of two, takes one row. A block holds one large team, or several small ones.
constexpr int kLargestTeam = 512;

struct Teams {
    int size = 1, threads;
    unsigned blocks;

    // Each thread takes up to `each` of a row's `items`. While the GPU has room, it takes fewer, which ends sooner.
    Teams(int64_t rows, int items, int each)
    {
        constexpr int kEnoughThreads = 1 << 16, kSmallestBlock = 128;
        while (size < kLargestTeam && size < items && (size * each < items || rows * size < kEnoughThreads)) size *= 2;
        threads = size < kSmallestBlock ? kSmallestBlock : size;
        blocks = (rows * size + threads - 1) / threads;
    }
};

DS_INLINE uint32_t team_index(int team)
{
    const int bits = __ffs(team) - 1;
    return blockIdx.x * (blockDim.x >> bits) + (threadIdx.x >> bits);
}

// Over a power of two of neighbours, up to a warp. Every thread of the warp must come here.
template <typename Combine> DS_INLINE float across_lanes(float value, int lanes, Combine combine)
{
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2)
        if (distance < lanes) value = combine(value, shuffle_xor(value, distance));
    return value;
}

// Every thread of the block must come here. Each use in a kernel needs a `partial` of its own.
template <typename Combine> DS_INLINE float across_team(float value, int team, float (&partial)[kLargestTeam / kWarp], Combine combine)
{
    value = across_lanes(value, team, combine);
    if (team <= kWarp) return value;
    if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = partial[((threadIdx.x & -team) / kWarp) + (threadIdx.x & (team / kWarp - 1))];
#pragma unroll
    for (int distance = 1; distance < kLargestTeam / kWarp; distance *= 2)
        if (distance < team / kWarp) value = combine(value, shuffle_xor(value, distance));
    return value;
}

DS_INLINE float team_sum(float value, int team, float (&partial)[kLargestTeam / kWarp])
{
    return across_team(value, team, partial, [](float a, float b) { return a + b; });
}

}  // namespace ds_rocm_compat::kernels
