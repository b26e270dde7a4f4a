#include "../platform/gpu.h"
#include "copy.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kMostSorters = 512;

// A merge sort of one row. Each value finds its place by a search of the neighbouring run.
__global__ __launch_bounds__(kMostSorters) void sort_row(int* values, int length)
{
    extern __shared__ int held[];
    int *row = values + int64_t(blockIdx.x) * length, *from = held, *to = held + length;
    for (int i = threadIdx.x; i < length; i += blockDim.x) from[i] = row[i];
    for (int run = 1; run < length; run *= 2) {
        __syncthreads();
        for (int i = threadIdx.x; i < length; i += blockDim.x) {
            const int own = from[i], other_run = (i & -run) ^ run, size = min(run, length - other_run);
            const int64_t bound = int64_t(own) + (other_run < i);  // among equals, the first run's come first
            int before = 0;
            for (int step = run; step; step /= 2)
                if (before + step <= size && from[other_run + before + step - 1] < bound) before += step;
            to[(i & ~run) + before] = own;
        }
        int* sorted = to;
        to = from, from = sorted;
    }
    __syncthreads();
    for (int i = threadIdx.x; i < length; i += blockDim.x) row[i] = from[i];
}

}  // namespace

void sort_rows(int* values, int64_t rows, int length, Stream stream)
{
    platform::launch(sort_row, dim3(rows), length < kMostSorters ? length : kMostSorters, 2 * length * sizeof(int), stream, values, length);
}

}  // namespace ds_rocm_compat::kernels
