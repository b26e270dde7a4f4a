// Prints what DeepSpeed's reduction_utils.h makes of blocks of each size, and its fp16 infinities.
#include <cstdio>

#include "reduction_utils.h"

extern "C" const char* rig_take_fault();
using Op = reduce::ROpType;

__global__ void reduce_block(float* out)
{
    auto block = cg::this_thread_block();
    cg::thread_block_tile<hw_warp_size> warp = cg::tiled_partition<hw_warp_size>(block);
    float sum = 1, lowest = 5 + threadIdx.x, highest = -5.0f - threadIdx.x;
    reduce::block<Op::Add, Op::Min, Op::Max>(block, warp, sum, lowest, highest);
    if (threadIdx.x == blockDim.x - 1) out[0] = sum, out[1] = lowest, out[2] = highest;
}

__global__ void infinities(float* out)
{
    out[0] = __half2float(reduce::init<Op::Min, __half>());
    out[1] = __half2float(reduce::init<Op::Max, __half>());
    out[2] = __high2float(reduce::init<Op::Min, __half2>());
    out[3] = __low2float(reduce::init<Op::Max, __half2>());
}

int main()
{
    float* out;
    (void)hipMalloc(&out, 4 * sizeof(float));
    for (int threads = 1; threads <= 1024; threads *= 2) {
        reduce_block<<<1, threads>>>(out);
        const char* fault = rig_take_fault();
        fault ? printf("%d: %s\n", threads, fault) : printf("%d: %g %g %g\n", threads, out[0], out[1], out[2]);
    }
    infinities<<<1, 1>>>(out);
    printf("infinities: %g %g %g %g\n", out[0], out[1], out[2], out[3]);
}
