// Attention for one query of each sequence, as its callers see it.
#pragma once

#include "../gemv/gemv.h"
#include "../rope/rope.h"

namespace ds_rocm_compat::kernels {

constexpr int kLargestHead = 256;
constexpr int kHeadAlignment = 8;

struct Heads {
    int queries, keys, size;
    float scale;
    Type norm_type;
    Norm query_norm, key_norm;  // RMS, over each head
    float soft_cap;  // of the scores; 0 for none

    constexpr int padded_size() const { return ceil_div(size, kHeadAlignment) * kHeadAlignment; }
};

// Cosines and sines, [batch, size]. They rotate the first `size` elements of a head, each with the one half of that away.
struct Rotary {
    const void *cos, *sin;
    Type type;
    int size, batch_stride;
};

// Makes the cosines and sines where each angle is a position times a frequency. `table` has room for both.
struct Frequencies {
    Array frequencies;  // [size / 2]
    int size;
    float scale;
    const int64_t* positions;
    int position_stride, position_offset;
};
Rotary make_rotary(const Frequencies& given, int batch, float* table, Stream stream);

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

// Rotates each new token, appends it to the cache, and attends. `batch` counts all sequences' tokens, and each sequence's
// go to the slots from `last` on. If it has several, `place_prompt` must have appended them.
struct Attention {
    Heads heads;
    Rotary rotary;
    Cache cache;
    Mask mask;
    int batch, tokens;
    const float* qkv;
    Array out;
    float* workspace;
};

// The same as DeepSpeed's layers ask for it: all in the cache's type, with additive masks and no head norms.
struct LayerAttention {
    Heads heads;
    Turn turn;
    const int64_t* positions;  // of each text's token; without them, its slot
    Cache cache;
    Addend mask, alibi;
    int batch;
    const void* qkv;
    void* out;
    float* workspace;
};

// Some queries of one text, as DeepSpeed lays them out. They are the last of the `keys` keys that they may see.
struct Atom {
    const int* blocks;
    int first_query, queries, block_count, keys, first_position, unused;
};

// For atoms of one query each, whose keys and values are in the cache already. Strides count elements.
struct PagedAttention {
    Heads heads;
    Type type;
    const Atom* atoms;
    int batch;  // of atoms
    int most_keys;  // of any atom, to plan by; -1 if the host does not know
    int window;  // keys that a query sees, its own among them; 0 for all
    const void *queries, *keys, *values;
    void* out;
    int64_t query_stride, out_stride, block_stride;
    int slot_stride, block_bits;  // a block has a power of two of slots
    float* workspace;
};

// Long texts are split over blocks of threads, and each leaves its share in the workspace.
constexpr int kMostSplits = 32, kEnoughBlocks = 512;

// A softmax over some of the keys: its weighted values, then its highest score, then the total of its weights.
constexpr int share_size(int padded_size) { return padded_size + 2; }

inline int most_splits(const Heads& heads, int batch)
{
    const int splits = ceil_div(kEnoughBlocks, batch * heads.keys);
    return splits < kMostSplits ? splits : kMostSplits;
}

inline int64_t workspace_floats(const Heads& heads, int batch)
{
    return int64_t(batch) * heads.queries * most_splits(heads, batch) * share_size(heads.padded_size());
}

bool needs_workspace(const LayerAttention& attention);

// Completes the QKV matmul of several tokens, and appends them to the cache. Where the attention is torch's,
// the queries go to [batch, heads, padded size], in the cache's type.
struct Prompt {
    Product qkv;
    Sums sums;
    void* queries;  // optional
};
void place_prompt(const Attention& attention, const Prompt& prompt, Stream stream);

// The variant depends on the number of keys only in steps of this many.
constexpr int kKeysOfOneVariant = 32;
struct AttentionVariant {
    bool splits_keys, groups_heads;
};
AttentionVariant attention_variant(const Attention& attention);

void attend(const Attention& attention, Stream stream);
void attend(const LayerAttention& attention, Stream stream);
void attend(const PagedAttention& attention, Stream stream);

}  // namespace ds_rocm_compat::kernels
