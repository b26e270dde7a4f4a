// The small steps around the layers, and around a product whose sums a BLAS library does.
#include "product.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = 4 * kThreads;

__global__ __launch_bounds__(kThreads) void normalise_rows(Product p, Array operand)
{
    const Linear& linear = p.linear;
    Inputs<float, 1> inputs(p, blockIdx.x);
    inputs.measure<kThreads>(linear);
    const int end = min(int(blockIdx.y + 1) * kTile, linear.inputs);
    for (int k = blockIdx.y * kTile + threadIdx.x; k < end; k += kThreads) {
        const float gain = linear.norm.gain ? read(linear.norm.gain, linear.type, k) : 1;
        const float shift = linear.norm.shift ? read(linear.norm.shift, linear.type, k) : 0;
        write(operand, int64_t(blockIdx.x) * linear.inputs + k, inputs.normalised(0, inputs.rows[0][k], gain, shift));
    }
}

__global__ __launch_bounds__(kThreads) void complete_rows(Product p, Sums sums)
{
    const Linear& linear = p.linear;
    const int column = blockIdx.y * kThreads + threadIdx.x;
    const Output output(p, true, blockIdx.x, column);
    if (!output.exists) return;
    const Place place = place_of(linear, column);
    const int64_t width = place.pick(linear.parts[0].outputs, linear.parts[1].outputs, linear.parts[2].outputs);
    const int64_t index = blockIdx.x * width + place.row;
    const float sum = read(place.pick(sums.parts[0], sums.parts[1], sums.parts[2]), sums.type, index);
    output.finish(p, sum, linear.gated ? read(sums.parts[1], sums.type, index) : 0);
}

__global__ __launch_bounds__(kThreads) void widen_elements(Array from, float* to, int count)
{
    const int i = blockIdx.x * kThreads + threadIdx.x;
    if (i < count) to[i] = read(from.data, from.type, i);
}

__global__ __launch_bounds__(kLargestHead) void rotary_angles(Frequencies f, float* cosines, float* sines)
{
    const float frequency = read(f.frequencies.data, f.frequencies.type, threadIdx.x % (blockDim.x / 2));
    const float angle = f.positions[int64_t(blockIdx.x) * f.position_stride] * frequency;
    cosines[blockIdx.x * blockDim.x + threadIdx.x] = cosf(angle) * f.scale;
    sines[blockIdx.x * blockDim.x + threadIdx.x] = sinf(angle) * f.scale;
}

}  // namespace

Rotary make_rotary(const Frequencies& given, int batch, int head_size, float* table, Stream stream)
{
    float* sines = table + batch * head_size;
    platform::launch(rotary_angles, dim3(batch), head_size, 0, stream, given, table, sines);
    return {table, sines, Type::Float32, head_size};
}

void normalise(const Product& p, Array operand, Stream stream)
{
    platform::launch(normalise_rows, dim3(p.batch, ceil_div(p.linear.inputs, kTile)), kThreads, 0, stream, p, operand);
}

void complete(const Product& p, const Sums& sums, Stream stream)
{
    platform::launch(complete_rows, dim3(p.batch, ceil_div(p.linear.outputs(), kThreads)), kThreads, 0, stream, p, sums);
}

void widen(Array from, float* to, int count, Stream stream)
{
    platform::launch(widen_elements, dim3(ceil_div(count, kThreads)), kThreads, 0, stream, from, to, count);
}

}  // namespace ds_rocm_compat::kernels
