// Our kernels for a few tokens at a time, as their callers see them. Activations and all arithmetic are fp32.
#pragma once

#include <cstdint>

namespace ds_rocm_compat::kernels {

using Stream = void*;

enum class Type { Float32, Float16, BFloat16 };
enum class Activation { None, Relu, Gelu, GeluTanh, Silu };

constexpr int size_of(Type type) { return type == Type::Float32 ? 4 : 2; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// An array whose type is known only at run time.
struct Array {
    void* data;
    Type type;
};

// A layer norm if `centred`, else an RMS norm. With no gain there is no norm.
struct Norm {
    const void *gain, *shift;
    float epsilon;
    int centred;
};

struct Matrix {
    const void *weight, *bias;
    int outputs;
};

// activation(weight . norm(x) + bias). The parts' outputs stand side by side, unless `gated`:
// then the first part, activated, multiplies the second.
struct Linear {
    Type type;
    Norm norm;
    Matrix parts[3];
    int inputs;
    int inputs_first;  // one part, laid out [inputs, outputs]
    Activation activation;
    int gated;

    constexpr int outputs() const { return gated ? parts[0].outputs : parts[0].outputs + parts[1].outputs + parts[2].outputs; }
};

struct Product {
    Linear linear;
    int batch;
    const float* x;
    float* out;
    int accumulate;  // add to what `out` holds
    Array copy;  // of `out`; optional
};

void multiply(const Product& product, Stream stream);

// The steps before and after a product that a BLAS library computes.
void normalise(const Product& product, Array operand, Stream stream);
struct Sums {
    const void* parts[3];
    Type type;
};
void complete(const Product& product, const Sums& sums, Stream stream);

void widen(Array from, float* to, int count, Stream stream);

constexpr int kLargestHead = 256;
constexpr int kHeadAlignment = 8;

struct Heads {
    int queries, keys, size;
    float scale;
    Type norm_type;
    Norm query_norm, key_norm;  // RMS, over each head

    constexpr int padded_size() const { return ceil_div(size, kHeadAlignment) * kHeadAlignment; }
};

// Cosines and sines, [batch, head size]. They turn each element with the one half a head away.
struct Rotary {
    const void *cos, *sin;
    Type type;
    int batch_stride;
};

// Makes the cosines and sines where each angle is a position times a frequency. `table` has room for both.
struct Frequencies {
    Array frequencies;  // [head size / 2]
    float scale;
    const int64_t* positions;
    int position_stride;
};
Rotary make_rotary(const Frequencies& given, int batch, int head_size, float* table, Stream stream);

// Keys and values are [batch, heads, capacity, padded size], padded with zeros.
// The new token goes to slot `last`, and sees the slots from `first` to its own.
struct Cache {
    void *keys, *values;
    Type type;
    int capacity, first, last;
};

// Slot i is hidden if element `offset + i` of its row is 0.
struct Mask {
    const void* data;
    int element_size;  // 1 or 8
    int64_t batch_stride;
    int offset;
};

// One new token for each text: rotates it, appends it to the cache, and attends.
struct Attention {
    Heads heads;
    Rotary rotary;
    Cache cache;
    Mask mask;
    int batch;
    const float* qkv;
    float *out, *workspace;
};

int64_t workspace_floats(const Heads& heads, int batch);
void attend(const Attention& attention, Stream stream);

}  // namespace ds_rocm_compat::kernels
