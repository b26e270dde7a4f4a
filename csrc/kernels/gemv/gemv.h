// Linear layers for a few tokens at a time, as their callers see them.
#pragma once

#include "../common/types.h"

namespace ds_rocm_compat::kernels {

// A layer norm if `centred`, else an RMS norm. With no gain there is no norm.
struct Norm {
    const void *gain, *shift;
    float epsilon;
    int centred;
    float gain_offset;  // Gemma stores each gain less 1
};

struct Matrix {
    const void *weight, *bias;
    int outputs;
    const void* scales;  // of FP6 or integer weights
    const uint8_t* zero_points;  // of integer weights. All parts have them, or none: then each is the middle code
};

// Weights of 4 or 8 bits, laid out [outputs, inputs] with the lowest bits first. Each is its code less the zero point, times
// the scale. Those two are [outputs, groups].
struct IntegerKernels;
struct Integers {
    const IntegerKernels* kernels;  // null for other weights
    int bits;
    int groups, group_bits;  // an input's group is its index, shifted by this much
    Type scale_type;
};

// activation(weight . norm(x) + bias). The parts' outputs stand side by side, unless `gated`:
// then the first part, activated, multiplies the second.
struct Linear {
    Type type;  // of the norm, the biases and plain weights
    Norm norm;
    Matrix parts[3];
    int inputs;
    int inputs_first;  // one part, laid out [inputs, outputs], and no gain_offset
    Activation activation;
    int gated;
    const void* last_words;  // of FP6 weights: see fp6.h
    Integers integers;

    constexpr int outputs() const { return gated ? parts[0].outputs : parts[0].outputs + parts[1].outputs + parts[2].outputs; }
};

// For a GEMV whose inputs are split over blocks. The arrivals are 0 before a launch, and after it.
struct SplitWorkspace {
    static constexpr unsigned kMostBlocks = 640, kMostSplits = 8, kSumsOfBlock = 256;
    int arrivals[kMostBlocks];
    float sums[kMostBlocks * kSumsOfBlock];
};

struct Product {
    Linear linear;
    int batch;
    const void* x;
    float* out;  // optional
    int accumulate;  // add to what `out` holds
    Array copy;  // of `out`; optional
    SplitWorkspace* workspace;  // `multiply` needs one if the weights have their inputs first
};

enum class Gemv { Unaligned, OneRow, FourRows, OneRowSplit, FourRowsSplit };
Gemv gemv_variant(const Product& product);

// The inputs are fp32. A centred norm needs weights with their inputs first.
void multiply(const Product& product, Stream stream);
// The inputs have the weights' type. There is no norm, and 16-byte loads can walk every array.
void multiply_typed(const Product& product, Stream stream);

// The steps before and after a product that a BLAS library computes. `x`, `out` and the sums are aligned to 16 bytes.
// `normalise` computes norm(x) alone, and so also serves as a step of its own.
void normalise(const Product& product, Stream stream);
struct Sums {
    const void* parts[3];
    Type type;
};
void complete(const Product& product, const Sums& sums, Stream stream);
// Both in one launch, where the second takes the first's `out`.
void complete_and_normalise(const Product& product, const Sums& sums, const Product& next, Stream stream);

}  // namespace ds_rocm_compat::kernels
