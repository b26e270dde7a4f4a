// Rotary embedding, and the move of new keys and values into a cache.
#pragma once

#include "../common/types.h"

namespace ds_rocm_compat::kernels {

// Turns the first `size` elements of a head, in pairs: neighbours, or those that are half of `size` apart.
struct Turn {
    int size, by_half;
    float theta;
    Array frequencies;  // [size / 2], in place of `theta`
    float scale = 1;
};

// The heads of some tokens, by their strides. Elements are neighbours.
struct HeadArray {
    void* data;
    int64_t text, head, token;
};

// A text's share of a ragged batch, as DeepSpeed lays it out.
struct Piece {
    int first_token, tokens, past_tokens, unused;
};

// A batch whose tokens stand in one row, and whose keys and values lie in blocks.
struct Ragged {
    const int* tokens;  // how many are not padding
    const int* text_of_token;
    const Piece* pieces;
    const int* const* blocks;  // of each text
    int block_size;
};

// Copies queries, keys and values, and turns the first two. Each may stay in place, or have no source.
// In a ragged batch, the `text` stride of the keys' and values' targets is that of a block.
struct Placement {
    Type type;
    HeadArray from[3], to[3];
    int query_heads, key_heads, head_size, batch, tokens;
    Turn turn;
    int first_position;
    const int64_t* positions;  // [batch, tokens]; optional
    Ragged ragged;  // optional
};

void place(const Placement& placement, Stream stream);

}  // namespace ds_rocm_compat::kernels
