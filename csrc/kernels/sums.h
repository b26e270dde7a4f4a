// Sums across the threads of a warp, or of a block.
#pragma once

#include "../platform/gpu.h"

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

}  // namespace ds_rocm_compat::kernels
