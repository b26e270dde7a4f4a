// What begins a pass through a decoder: it fills the residual stream, which is fp32.
#pragma once

#include "../gemv/gemv.h"

namespace ds_rocm_compat::kernels {

// One token for each sequence. Each step is rounded to the tables' type, as in the model.
struct Embedding {
    const int64_t* tokens;
    Type type;
    const void* table;
    int vocabulary;
    float scale;
    const void* position_table;  // optional
    int most_positions;
    const int64_t* positions;
    int position_offset;
};

// Both also make a workspace ready, if they are given one.
void embed(const Embedding& embedding, float* to, int batch, int width, SplitWorkspace* workspace, Stream stream);
void widen(Array from, float* to, int count, SplitWorkspace* workspace, Stream stream);

}  // namespace ds_rocm_compat::kernels
