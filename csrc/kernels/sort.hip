#include "../platform/gpu.h"
#include "copy.h"

namespace ds_rocm_compat::kernels {
namespace {

using platform::kWarp;
constexpr int kMostSorters = 512;

// What place `i` holds after it is compared with the one `distance` away.
DS_INLINE int ordered(int own, int other, int i, int distance, int run)
{
    return !(i & distance) == !(i & run) ? min(own, other) : max(own, other);
}

// A bitonic sort of one row, padded to `size`, a power of two. Steps within a warp need no barrier.
__global__ __launch_bounds__(kMostSorters) void sort_row(int* values, int length, int size)
{
    __shared__ int held[kLongestSortedRow];
    int* row = values + int64_t(blockIdx.x) * length;
    for (int run = kWarp; run <= size; run *= 2) {
        for (int distance = run / 2; distance >= kWarp; distance /= 2) {
            __syncthreads();
            for (int pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
                const int i = 2 * pair - (pair & (distance - 1)), a = held[i], b = held[i + distance];
                if ((a > b) == !(i & run)) held[i] = b, held[i + distance] = a;
            }
        }
        __syncthreads();
        for (int i = threadIdx.x; i < size; i += blockDim.x) {
            int own = run > kWarp ? held[i] : i < length ? row[i] : INT32_MAX;
            for (int part = run > kWarp ? run : 2; part <= run; part *= 2) {
#pragma unroll
                for (int distance = kWarp / 2; distance; distance /= 2)
                    if (distance < part) own = ordered(own, platform::shuffle_xor(own, distance), i, distance, part);
            }
            if (run < size) held[i] = own;
            else if (i < length) row[i] = own;
        }
    }
}

}  // namespace

void sort_rows(int* values, int64_t rows, int length, Stream stream)
{
    int size = kWarp;
    while (size < length) size *= 2;
    platform::launch(sort_row, dim3(rows), size < kMostSorters ? size : kMostSorters, 0, stream, values, length, size);
}

}  // namespace ds_rocm_compat::kernels
