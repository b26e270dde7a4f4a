// What Python tells the decoder: a list of steps, and one call of it. abi.h describes these to Python.
#pragma once

#include "../kernels/attention/attention.h"
#include "../kernels/embedding/embedding.h"
#include "../kernels/gemv/integer.h"

namespace ds_rocm_compat::decoder {

using namespace kernels;

enum class StepKind { Linear, Attention, Norm };

struct AttentionStep {
    Heads heads;
    int window;  // keys that a token sees, its own among them; 0 for all
    int rope;  // which of the call's
};

// A step takes the result of the one before it. After one that adds to the residual stream, that is the stream.
struct Step {
    StepKind kind;
    int adds_to_residual;
    int is_summed_over_ranks;  // before its bias. It has one part, and no gate
    int layer, ends_layer;
    Linear linear;  // a norm's step has only the type, the norm and the inputs
    AttentionStep attention;
};

// The keys and values of some layers in one buffer: [layers, 2, batch, heads, capacity, padded size].
struct CacheGroup {
    char* data;
    Type type;
    int layers, capacity, begin, end;  // the slots of the past tokens
};

// One of the two, or neither.
struct Rope {
    Rotary angles;
    Frequencies frequencies;
};
constexpr int kMostRopes = 2;

// For the self-check: these rows of the residual stream after each step that adds to it.
struct Trace {
    const int* rows;  // on the host
    int count;
    float* out;
};

struct Call {
    const Step* steps;
    int step_count, width;
    int batch, tokens, past_tokens;  // `tokens` are new, in each sequence
    int uses_blas;
    int is_prefill;  // Python attends, and it uses BLAS. Several tokens are never held to a window
    Array input;
    Embedding embedding;  // in place of the input, if it has a table
    const Linear* head;  // optional
    Array logits;
    void* const* outputs;  // the hidden state after each layer, or null; null where it is not wanted
    Type output_type;
    float* scratch;
    Rope ropes[kMostRopes];
    Mask mask;
    const CacheGroup* cache;
    Array operand;  // of each matmul, with BLAS
    Array exchange;  // [rows, width], for a sum over the ranks
    void* queries;  // for Python's attention
    Trace trace;
    int device;
    Stream stream;

    int rows() const { return batch * tokens; }
};

}  // namespace ds_rocm_compat::decoder
