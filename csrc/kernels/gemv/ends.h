// What the kernels of a product share: the norm before it, and the bias, activation and residual after it.
#pragma once

#include "gemv.h"
#include "../common/numbers.h"
#include "../common/sums.h"

namespace ds_rocm_compat::kernels {

constexpr int kTexts = 4;  // that one block serves, where the batch is above 1

// The inputs of R texts, from `first` on. Past the end of the batch, the last one repeats.
template <typename X, int R> struct Inputs {
    const X* rows[R];
    float mean[R], scale[R];

    DS_INLINE Inputs(const Product& p, int first)
    {
#pragma unroll
        for (int r = 0; r < R; r++) {
            rows[r] = static_cast<const X*>(p.x) + int64_t(min(first + r, p.batch - 1)) * p.linear.inputs;
            mean[r] = 0, scale[r] = 1;
        }
    }

    // Every block works these out for itself: that is quicker than one more launch.
    template <int kThreads> DS_INLINE void measure(const Linear& linear)
    {
        __shared__ float partial[2][kThreads / kWarp][R];
        if (!linear.norm.gain) return;
        const float share = 1.0f / linear.inputs;
        if (linear.norm.centred) {
            float sums[R] = {};
            each<kThreads>(linear.inputs, [&](int r, float x) { sums[r] += x; });
            block_sums(sums, partial[0]);
#pragma unroll
            for (int r = 0; r < R; r++) mean[r] = sums[r] * share;
        }
        float squares[R] = {};
        each<kThreads>(linear.inputs, [&](int r, float x) { squares[r] += (x - mean[r]) * (x - mean[r]); });
        block_sums(squares, partial[1]);
#pragma unroll
        for (int r = 0; r < R; r++) scale[r] = rsqrtf(squares[r] * share + linear.norm.epsilon);
    }

    DS_INLINE float normalised(int r, float x, float gain, float shift) const { return (x - mean[r]) * scale[r] * gain + shift; }

    // N neighbours of the first sequence's, once they have been measured. The norm's arrays may have any type.
    template <int N> DS_INLINE void read_normalised(const Linear& linear, int k, float (&values)[N]) const
    {
        float gains[N], shifts[N] = {};
        read(rows[0], Type::Float32, k, values);
        if (!linear.norm.gain) return;
        read(linear.norm.gain, linear.type, k, gains);
        if (linear.norm.shift) read(linear.norm.shift, linear.type, k, shifts);
#pragma unroll
        for (int i = 0; i < N; i++) values[i] = normalised(0, values[i], gains[i] + linear.norm.gain_offset, shifts[i]);
    }

private:
    template <int kThreads, typename Visit> DS_INLINE void each(int width, Visit visit) const
    {
        constexpr int N = kPerLoad<X>;
        const int in_packs = width % N ? 0 : width;
#pragma unroll 2
        for (int i = N * threadIdx.x; i < in_packs; i += N * kThreads) {
#pragma unroll
            for (int r = 0; r < R; r++) {
                Pack<X, N> x;
                x.load(rows[r] + i);
#pragma unroll
                for (int n = 0; n < N; n++) visit(r, x[n]);
            }
        }
#pragma unroll 1
        for (int i = in_packs + threadIdx.x; i < width; i += kThreads) {
#pragma unroll
            for (int r = 0; r < R; r++) visit(r, to_float(rows[r][i]));
        }
    }
};

// A row of one of the parts.
struct Place {
    int part, row;

    // Indexing a kernel's argument by a variable would copy it to scratch memory.
    template <typename T> DS_INLINE T pick(T first, T second, T third) const { return part == 0 ? first : part == 1 ? second : third; }

    DS_INLINE Matrix matrix_in(const Linear& linear) const
    {
        const Matrix &a = linear.parts[0], &b = linear.parts[1], &c = linear.parts[2];
        return {pick(a.weight, b.weight, c.weight), pick(a.bias, b.bias, c.bias), pick(a.outputs, b.outputs, c.outputs),
                pick(a.scales, b.scales, c.scales), pick(a.zero_points, b.zero_points, c.zero_points)};
    }
};

DS_INLINE Place place_of(const Linear& linear, int output)
{
    const int second = output - linear.parts[0].outputs, third = second - linear.parts[1].outputs;
    return second < 0 ? Place{0, output} : third < 0 ? Place{1, second} : Place{2, third};
}

// N neighbours among the sums that a BLAS library has left.
template <int N> DS_INLINE void read(const Sums& sums, const Linear& linear, int64_t text, Place place, float (&values)[N])
{
    const int64_t index = text * place.matrix_in(linear).outputs + place.row;
    read(place.pick(sums.parts[0], sums.parts[1], sums.parts[2]), sums.type, index, values);
}

// N neighbouring elements of the result. Made before the sums, so that its loads wait together with those of the weights.
template <int N = 1> struct Output {
    bool exists;
    int64_t index;
    float bias[N] = {}, second_bias[N] = {}, residual[N] = {};

    DS_INLINE Output(const Product& p, bool wanted, int text, int output)
        : exists(wanted && text < p.batch && output < p.linear.outputs()), index(int64_t(text) * p.linear.outputs() + output)
    {
        if (!exists) return;
        const Linear& linear = p.linear;
        const Place place = place_of(linear, output);
        if (const void* biases = place.matrix_in(linear).bias) read(biases, linear.type, place.row, bias);
        if (linear.gated && linear.parts[1].bias) read(linear.parts[1].bias, linear.type, output, second_bias);
        if (p.accumulate) read(p.out, Type::Float32, index, residual);
    }

    DS_INLINE void finish(const Product& p, const float (&sums)[N], const float (&second_sums)[N]) const
    {
        float values[N];
#pragma unroll
        for (int i = 0; i < N; i++) values[i] = sums[i] + bias[i];
        activate_all(p.linear.activation, values);
#pragma unroll
        for (int i = 0; i < N; i++) values[i] = values[i] * (p.linear.gated ? second_sums[i] + second_bias[i] : 1) + residual[i];
        if (p.out) store(p.out + index, values);
        if (p.copy.data) write(p.copy, index, values);
    }
};

template <typename... T> bool are_aligned(const T*... arrays) { return (uintptr_t(arrays) | ...) % sizeof(platform::Bytes16) == 0; }

// Whether the sums and the biases can be read kRun at a time.
inline bool outputs_come_in_runs(const Linear& linear)
{
    bool in_runs = true;
    for (const Matrix& part : linear.parts) in_runs &= part.outputs % kRun == 0 && are_aligned(part.bias);
    return in_runs;
}

// Whether 16-byte loads can walk every array, given the length of the weights' rows.
inline bool loads_are_aligned(const Linear& linear, int row_length)
{
    return row_length * size_of(linear.type) % sizeof(platform::Bytes16) == 0 &&
           are_aligned(linear.norm.gain, linear.norm.shift, linear.parts[0].weight, linear.parts[1].weight, linear.parts[2].weight);
}

}  // namespace ds_rocm_compat::kernels
