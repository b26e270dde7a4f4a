#include "../../platform/gpu.h"
#include "copy.h"

namespace ds_rocm_compat::kernels {
namespace {

using platform::kWarp;

constexpr int kBuckets = 512;  // one for each thread

// Over the threads of the block, up to and with this one.
DS_INLINE int running_sum(int value)
{
    __shared__ int totals[kBuckets / kWarp];
    int total = value;
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
        const int other = platform::shuffle_xor(total, distance);
        total += other, value += threadIdx.x & distance ? other : 0;
    }
    if (threadIdx.x % kWarp == 0) totals[threadIdx.x / kWarp] = total;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kBuckets / kWarp; warp++) value += warp < threadIdx.x / kWarp ? totals[warp] : 0;
    return value;
}

// Deals one row into buckets by the values' high bits. Each value then counts those of its bucket that come before it.
__global__ __launch_bounds__(kBuckets) void sort_row(int* values, int length, int low_bits)
{
    __shared__ int dealt[kLongestSortedRow], bounds[kBuckets + 1];
    int* row = values + int64_t(blockIdx.x) * length;
    const auto bucket = [&](int value) { return min(max(value >> low_bits, 0), kBuckets - 1); };
    bounds[threadIdx.x] = 0;
    if (threadIdx.x == 0) bounds[kBuckets] = length;
    __syncthreads();
    for (int i = threadIdx.x; i < length; i += kBuckets) atomicAdd(&bounds[bucket(row[i])], 1);
    __syncthreads();
    bounds[threadIdx.x] = running_sum(bounds[threadIdx.x]);
    __syncthreads();
    // A bucket fills from its end, so its bound moves to its start.
    for (int i = threadIdx.x; i < length; i += kBuckets) dealt[atomicAdd(&bounds[bucket(row[i])], -1) - 1] = row[i];
    __syncthreads();
    for (int i = threadIdx.x; i < length; i += kBuckets) {
        const int value = dealt[i], start = bounds[bucket(value)], end = bounds[bucket(value) + 1];
        int place = start;
#pragma unroll 1
        for (int other = start; other < end; other++) place += dealt[other] < int64_t(value) + (other < i);
        row[place] = value;
    }
}

}  // namespace

void sort_rows(int* values, int64_t rows, int length, int64_t limit, Stream stream)
{
    int low_bits = 0;
    while (low_bits < 31 && int64_t(kBuckets) << low_bits < limit) low_bits++;
    platform::launch(sort_row, dim3(rows), kBuckets, 0, stream, values, length, low_bits);
}

}  // namespace ds_rocm_compat::kernels
