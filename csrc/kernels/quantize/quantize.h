// Values as integers of 4 or 8 bits, with a step, and perhaps an offset, for each group.
#pragma once

#include "../common/types.h"

namespace ds_rocm_compat::kernels {

// Of two 4-bit codes, the first is the high half of their byte. Their groups have an even size.
struct Codes {
    int8_t* data;
    float* parameters;  // [groups, 1 or 2]
    int bits, symmetric;
    int64_t group_size;
};

void decode(const Codes& codes, int64_t groups, Array values, Stream stream);

// Encodes `values`, or else the sum of `terms` equal parts of `summed`.
struct Encoding {
    Codes codes;
    int groups;
    Array values;
    int stages = 1, nodes = 1, devices = 1;  // the groups come as [nodes, devices, stages, ...], and go the other way round
    Codes summed;
    int terms;
    Array error;  // optional: it is added, and then becomes a running mean of what is lost
    float beta;
};

void launch(const Encoding& encoding, Stream stream);

// Rounds in place to the values that `bits` can hold.
struct Rounding {
    Array values;
    int groups;
    int64_t group_size;
    int bits, symmetric, stochastic;
    uint64_t seed;
};

void launch(const Rounding& rounding, Stream stream);

}  // namespace ds_rocm_compat::kernels
