// The softmax of attention scores.
#pragma once

#include "../common/types.h"

namespace ds_rocm_compat::kernels {

// In place on scores [batch, heads, queries, keys]. Query i sees the keys from first_key + i to last_key + i.
struct Softmax {
    Array scores;
    int64_t row_stride;
    Addend mask, alibi;  // of the scores' type
    float scale;
    int batch, heads, queries, keys, first_key, last_key;
};

void softmax(const Softmax& softmax, Stream stream);

// Sets the scores to what the softmax would add to them, for a library's attention.
void write_addends(const Softmax& softmax, Stream stream);

}  // namespace ds_rocm_compat::kernels
