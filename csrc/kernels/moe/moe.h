// A mixture of experts: choosing them, sorting the tokens by them, their products, and mixing the results.
#pragma once

#include "../gemv/gemv.h"

namespace ds_rocm_compat::kernels {

constexpr int kUnassigned = -1;  // a padding token's expert and slot

// All but `counts` and `ends` are [tokens, choices].
struct Routing {
    int tokens, experts, choices;
    int* counts;  // of each expert's tokens
    int64_t* ends;  // of each expert's rows
    float* scores;
    int *chosen, *offsets, *slots;  // the expert; the row among its own; the row among all
};

// Adds to `counts`, and writes `scores`, `chosen` and `offsets`. Tokens from `*real_tokens` on are padding.
void choose_experts(const Routing& routing, Array logits, const int* real_tokens, Stream stream);
// Writes `ends` and `slots`. Rows have a multiple of 8 elements, of 16 bits.
void scatter(const Routing& routing, const void* by_token, void* by_slot, int width, Stream stream);
// Sums each token's rows by their scores, and clears `counts`.
void gather(const Routing& routing, const void* by_slot, Array by_token, int width, bool normalises, Stream stream);

// The weights are [experts, inputs, outputs], and the biases [experts, outputs]. All is of one 16-bit type, and aligned.
void multiply_by_experts(const Product& product, const int64_t* ends, int experts, Stream stream);
// Finishes it from `sums` [experts, rows, outputs], which has each row's product with every expert.
void pick_by_experts(const Product& product, const void* sums, const int64_t* ends, int experts, Stream stream);

}  // namespace ds_rocm_compat::kernels
