// Norms and element-wise steps, on contiguous rows of any width. The arrays of a call have one type. Where a row is a multiple
// of 16 bytes long, they are aligned so. An output may be an input, and whatever is null is left out.
#pragma once

#include "../common/types.h"

namespace ds_rocm_compat::kernels {

struct Rows {
    Type type;
    int64_t count;
    int width;
};

// output = norm(input + residual + bias) * gain + shift. No shift makes it an RMS norm.
struct RowNorm {
    Rows rows;
    void *output, *sum_output;
    const void *input, *residual, *bias, *gain, *shift;
    float epsilon;
};

struct Term {
    const void* data;
    float factor = 1;
    const void* column_factors;
};

// output = activation(terms + biases * bias_factor). A lone term has no column factors, and only it has an activation.
struct Mix {
    Rows rows;
    void* output;
    Term terms[3];
    const void* biases[2];
    Activation activation;
    float bias_factor = 1;
};

// Of input rows twice as wide: the first half times the activated second, or each activated element times the next.
struct Gate {
    Rows rows;
    void* output;
    const void *input, *bias;
    Activation activation;
    int alternates;
};

void launch(const RowNorm& norm, Stream stream);
void launch(const Mix& mix, Stream stream);
void launch(const Gate& gate, Stream stream);

}  // namespace ds_rocm_compat::kernels
