// The kernels for weights of 4 or 8 bits. They are an op of their own, which hands the decoder this table.
#pragma once

#include "gemv.h"

namespace ds_rocm_compat::kernels {

struct IntegerKernels {
    // The inputs are fp32, and `digits` has room for as many floats.
    void (*multiply)(const Product& product, float* digits, Stream stream);
    // Some rows of one part, as [rows, inputs].
    void (*dequantize)(const Linear& linear, int part, int first_row, int rows, Array out, Stream stream);
};

const IntegerKernels* integer_kernels();

}  // namespace ds_rocm_compat::kernels
