// misbehave KERNEL: runs one kernel on the CPU runtime, and prints what became of it.
#include <hip/hip_runtime.h>

#include <cstdio>
#include <map>
#include <string>

extern "C" const char* rig_take_fault();
extern "C" long rig_launch_count();

__global__ void sum_wave(int* out, int)
{
    int sum = threadIdx.x;
    for (int distance = 1; distance < warpSize; distance *= 2) sum += __shfl_xor(sum, distance);
    if (threadIdx.x == 0) out[0] = sum;
}

__global__ void pass_through_shared(int* out, int shift)
{
    __shared__ int values[64];
    values[threadIdx.x + shift] = threadIdx.x;
    __syncthreads();
    if (threadIdx.x == 0) out[0] = values[63];
}

__global__ void read_unwritten(int* out, int written)
{
    __shared__ int values[64];
    if (threadIdx.x < written) values[threadIdx.x] = 1;
    __syncthreads();
    out[0] = values[63 - threadIdx.x];
}

__global__ void write_at(int* out, int index) { out[index] = 7; }
__global__ void __launch_bounds__(32) bounded(int* out, int) { out[0] = 7; }
__global__ void read_at(int* out, int index) { out[0] = out[index]; }
__global__ void last_block(int* out, int) { out[0] = blockIdx.x; }
__global__ void convert(int* out, int zero) { out[0] = int(1e20f + zero) + (out[1] % zero & zero); }

int main(int, char** arguments)
{
    struct Launch {
        void (*kernel)(int*, int);
        int argument, threads = 64, blocks = 1;
    };
    const Launch launch = std::map<std::string, Launch>{
        {"sum_wave", {sum_wave, 0}},           {"barrier", {pass_through_shared, 0}},  {"overrun_shared", {pass_through_shared, 1}},
        {"read_unwritten", {read_unwritten, 63}}, {"write_past_end", {write_at, 4}},   {"write_before_start", {write_at, -1}},
        {"read_past_end", {read_at, 4}},       {"convert", {convert, 0}},              {"too_many_threads", {write_at, 0, 1025}},
        {"past_launch_bound", {bounded, 0}}, {"last_block", {last_block, 0, 1, 1000}},
    }.at(arguments[1]);
    int* out;
    (void)hipMalloc(&out, 4 * sizeof(int));
    launch.kernel<<<launch.blocks, launch.threads>>>(out, launch.argument);
    const char* fault = rig_take_fault();
    printf("{\"out\": %d, \"launches\": %ld, \"error\": \"%s\", \"fault\": \"%s\"}\n", out[0], rig_launch_count(),
           hipGetErrorString(hipGetLastError()), fault ? fault : "");
}
