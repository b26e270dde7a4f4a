// All that `generate` does between a token's logits and the next token.
#pragma once

#include "../common/types.h"

namespace ds_rocm_compat::kernels {

enum class Progress { Going, Finished, NotANumber };

// What transformers' processors do, in their order. A neutral value turns each off.
struct Processing {
    float penalty;
    const int64_t* first_penalised;  // for each sequence, the place of its first token that counts; optional
    int shortest;  // no sequence ends while it is shorter
    float temperature;
    int top_k;
    float dropped_share;  // 1 less top-p
    float min_p;
};

struct NextToken {
    Array logits;
    int64_t logit_stride;
    float soft_cap;  // 0 for none. Its steps are rounded to the logits' type, as in the model
    int batch, vocabulary;
    Processing processing;
    const float* noise;  // exponential, [batch, vocabulary], as torch.multinomial draws it. Without it, the highest score wins
    int64_t* sequences;  // the token goes behind the `length` that each has
    int64_t sequence_stride;
    int length;
    const int64_t* end_tokens;
    int end_count;
    int64_t padding;  // for a sequence that has finished
    int64_t* report;  // each sequence's token, then each one's Progress, which is also read
    float* workspace;  // of `workspace_floats`, aligned to 16 bytes
    Stream stream;
};

int64_t workspace_floats(const NextToken& next);
void choose(const NextToken& next);

}  // namespace ds_rocm_compat::kernels
