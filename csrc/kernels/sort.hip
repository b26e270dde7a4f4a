#include "../platform/gpu.h"
#include "copy.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kMostSorters = 512;

// A bitonic sort of one row, padded to `size`, a power of two.
__global__ __launch_bounds__(kMostSorters) void sort_row(int* values, int length, int size)
{
    __shared__ int held[kLongestSortedRow];
    int* row = values + int64_t(blockIdx.x) * length;
    for (int i = threadIdx.x; i < size; i += blockDim.x) held[i] = i < length ? row[i] : INT32_MAX;
    __syncthreads();
    for (int run = 2; run <= size; run *= 2) {
        for (int distance = run / 2; distance; distance /= 2) {
            for (int pair = threadIdx.x; pair < size / 2; pair += blockDim.x) {
                const int i = 2 * pair - (pair & (distance - 1)), a = held[i], b = held[i + distance];
                if ((a > b) == !(i & run)) held[i] = b, held[i + distance] = a;
            }
            __syncthreads();
        }
    }
    for (int i = threadIdx.x; i < length; i += blockDim.x) row[i] = held[i];
}

}  // namespace

void sort_rows(int* values, int64_t rows, int length, Stream stream)
{
    int size = 2;
    while (size < length) size *= 2;
    platform::launch(sort_row, dim3(rows), size / 2 < kMostSorters ? size / 2 : kMostSorters, 0, stream, values, length, size);
}

}  // namespace ds_rocm_compat::kernels
