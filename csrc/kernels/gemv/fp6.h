// Weights of six bits: a sign, three of exponent and two of mantissa, with an fp16 scale for each row.
//
// Sixteen weights fill three words: two in `words`, and one in `last_words`. Each of the twelve bytes has one weight as
// s..eeemm, which is the high byte of an fp16 that is 4096 times too small. The spare bits hold the other four.
#pragma once

#include "gemv.h"

namespace ds_rocm_compat::kernels {

constexpr int kFp6Run = 32;  // rows hold a whole number of these

struct Fp6Matrix {
    void *words, *last_words;
    const void* scales;  // optional
    int rows, columns;
};

// Of fp16 weights. One that FP6 lacks becomes another.
void pack(const void* weights, const Fp6Matrix& matrix, Stream stream);
void unpack(const Fp6Matrix& matrix, Array weights, Stream stream);
// `x` is of the type of `out`, which has 16 bits.
void multiply(const Fp6Matrix& matrix, const void* x, int batch, Array out, Stream stream);

}  // namespace ds_rocm_compat::kernels
