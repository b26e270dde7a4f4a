// Our own kernels, for the shapes that DeepSpeed's get wrong. All arithmetic is in fp32.
#pragma once

#include <hip/hip_fp16.h>

#include <cstdint>

namespace ds_rocm_compat {

// output = norm(input + residual + bias) * gamma + beta, at any width. No beta makes it an RMS norm.
// `residual`, `bias` and `sum_output` may be null too, and the outputs may be the inputs.
template <typename T> struct Norm {
    T *output, *sum_output;
    const T *input, *residual, *bias, *gamma, *beta;
    float epsilon;
    int64_t rows, width;
};

// Splits qkv [batch, tokens, (heads + 2 * kv_heads) * head_size] into query [batch, heads, tokens, head_size]
// and places `past` onward of keys and values [batch, heads, capacity, head_size], with rotary embedding.
template <typename T> struct SplitHeads {
    T *query, *keys, *values;
    const T* qkv;
    const int64_t* positions;  // [batch, tokens]; without them, the tokens count on from `past`
    int batch, tokens, heads, kv_heads, head_size, past, capacity, rotary_size;
    bool rotate_half;
    float rope_theta;
};

// Something added to attention scores. A stride of 0 broadcasts; null data adds nothing.
template <typename T> struct Addend {
    const T* data;
    int64_t batch_stride, head_stride, query_stride, key_stride;
};

// In place on scores [batch, heads, queries, keys]. Query i sees the keys from first_key + i to last_key + i.
template <typename T> struct Softmax {
    T* scores;
    Addend<T> mask, alibi;
    float scale;
    int64_t batch, heads, queries, keys, first_key, last_key;
};

template <typename T> void launch(const Norm<T>& norm, hipStream_t stream);
template <typename T> void launch(const SplitHeads<T>& split, hipStream_t stream);
template <typename T> void launch(const Softmax<T>& softmax, hipStream_t stream);

}  // namespace ds_rocm_compat
