// The fused route's attention.
#include "flat_text.h"

namespace ds_rocm_compat::kernels {
namespace {

template <typename T> struct FusedText : attention::FlatText<Attention, T, float> {
    using Sight = int64_t;  // not yet compared with 0, so that nothing waits for the load

    DS_INLINE FusedText(const Attention& a, int index, int key_head, int) : attention::FlatText<Attention, T, float>(a, index, key_head) {}

    DS_INLINE Sight look(const Attention& a, int slot) const
    {
        if (!a.mask.data) return 1;
        const int64_t at = this->index * a.mask.batch_stride + a.mask.offset + slot;
        if (a.mask.element_size == 1) return static_cast<const uint8_t*>(a.mask.data)[at];
        return static_cast<const int64_t*>(a.mask.data)[at];
    }

    static DS_INLINE float logit(float score, Sight sight) { return sight ? score : -INFINITY; }

    // One warp norms and rotates one head of the new token, and calls `put` with each element.
    template <typename Put> DS_INLINE void prepare(const Attention& a, int which, bool is_query, bool is_key, Put put) const
    {
        const float* head = this->given(a, which);
        const int size = a.heads.size, half = size / 2, lane = threadIdx.x % kWarp;
        const void* gain = is_query ? a.heads.query_norm.gain : is_key ? a.heads.key_norm.gain : nullptr;
        float scale = 1;
        if (gain) {
            float squares = 0;
            for (int i = lane; i < size; i += kWarp) squares += head[i] * head[i];
            scale = rsqrtf(warp_sum(squares) / size + (is_query ? a.heads.query_norm.epsilon : a.heads.key_norm.epsilon));
        }
        const auto normed = [&](int i) { return gain ? head[i] * scale * read(gain, a.heads.norm_type, i) : head[i]; };
#pragma unroll 2
        for (int i = lane; i < a.heads.padded_size(); i += kWarp) {
            float value = i < size ? normed(i) : 0;
            if (a.rotary.cos && (is_query || is_key) && i < size) {
                const int64_t angle = int64_t(this->index) * a.rotary.batch_stride + i;
                const float partner = normed(i < half ? i + half : i - half) * (i < half ? -1 : 1);
                value = value * read(a.rotary.cos, a.rotary.type, angle) + partner * read(a.rotary.sin, a.rotary.type, angle);
            }
            put(i, value);
        }
    }
};

// A warp takes one head of one token.
template <typename T> __global__ __launch_bounds__(attention::kThreads) void place_prompt_heads(Attention a, int tokens, T* queries)
{
    const int row = blockIdx.x, which = blockIdx.y * attention::kWarps + threadIdx.x / kWarp, key = which - a.heads.queries;
    if (key >= 2 * a.heads.keys) return;
    const bool is_query = key < 0, is_key = !is_query && key < a.heads.keys;
    const FusedText<T> token(a, row, 0, 0), text(a, row / tokens, is_query ? 0 : key % a.heads.keys, 0);
    T* target = is_query ? queries + (int64_t(row) * a.heads.queries + which) * a.heads.padded_size()
                         : (is_key ? text.keys : text.values) + text.offset(a, text.end + row % tokens);
    token.prepare(a, which, is_query, is_key, [&](int i, float element) { assign(target[i], element); });
}

}  // namespace

void place_prompt(const Attention& a, int tokens, void* queries, Stream stream)
{
    const dim3 grid(a.batch, ceil_div(a.heads.queries + 2 * a.heads.keys, attention::kWarps));
    dispatch(a.cache.type, [&](auto element) {
        using T = decltype(element);
        platform::launch(place_prompt_heads<T>, grid, attention::kThreads, 0, stream, a, tokens, static_cast<T*>(queries));
    });
}

void attend(const Attention& a, Stream stream)
{
    using namespace attention;
    const Plan plan = flat_plan(a);
    dispatch(a.cache.type, [&](auto element) {
        using Text = FusedText<decltype(element)>;
        (plan.groups(a.heads, a.batch) ? launch<Text, kGroup> : launch<Text, 1>)(a, plan, stream);
    });
}

}  // namespace ds_rocm_compat::kernels
