// The fused route's attention.
#include "flat_text.h"
#include "../gemv/ends.h"

namespace ds_rocm_compat::kernels {
namespace {

// A few lanes norm and rotate one head of a token, N elements at a time, from `get` to `put`. A warp's heads are all of one kind.
template <int N, typename Get, typename Put>
DS_INLINE void prepare_head(const Attention& a, int token, bool is_query, bool is_key, int lanes, Get get, Put put)
{
    const int size = a.heads.size, half = a.rotary.size / 2, first = (threadIdx.x & (lanes - 1)) * N;
    const void* gain = is_query ? a.heads.query_norm.gain : is_key ? a.heads.key_norm.gain : nullptr;
    const float gain_offset = is_query ? a.heads.query_norm.gain_offset : a.heads.key_norm.gain_offset;
    float scale = 1;
    if (gain) {
        float squares = 0, values[N];
        for (int i = first; i < size; i += lanes * N) {
            get(i, values);
#pragma unroll
            for (float value : values) squares += value * value;
        }
        squares = across_lanes(squares, lanes, [](float a, float b) { return a + b; });
        scale = rsqrtf(squares / size + (is_query ? a.heads.query_norm.epsilon : a.heads.key_norm.epsilon));
    }
    const auto get_normed = [&](int i, float (&values)[N]) {
        get(i, values);
        if (!gain) return;
        float gains[N];
        read(gain, a.heads.norm_type, i, gains);
#pragma unroll
        for (int n = 0; n < N; n++) values[n] = values[n] * scale * (gains[n] + gain_offset);
    };
#pragma unroll(N == 1 ? 2 : 1)
    for (int i = first; i < a.heads.padded_size(); i += lanes * N) {
        float values[N] = {};
        if (i < size) get_normed(i, values);
        if (a.rotary.cos && (is_query || is_key) && i < a.rotary.size) {
            const int64_t angle = int64_t(token) * a.rotary.batch_stride + i;
            float partners[N], cosines[N], sines[N];
            get_normed(i < half ? i + half : i - half, partners);
            read(a.rotary.cos, a.rotary.type, angle, cosines), read(a.rotary.sin, a.rotary.type, angle, sines);
#pragma unroll
            for (int n = 0; n < N; n++) values[n] = values[n] * cosines[n] + (i < half ? -partners[n] : partners[n]) * sines[n];
        }
        put(i, values);
    }
}

template <typename T, bool kCapsScores = false> struct FusedText : attention::FlatText<Attention, T, float> {
    using Sight = int64_t;  // not yet compared with 0, so that nothing waits for the load
    float soft_cap;
    int sequence;
    bool stores_token;

    DS_INLINE FusedText(const Attention& a, int index, int key_head, int)
        : attention::FlatText<Attention, T, float>(a, index, key_head, index / a.tokens, index % a.tokens),
          soft_cap(a.heads.soft_cap),
          sequence(index / a.tokens),
          stores_token(a.tokens == 1)
    {
    }

    DS_INLINE Sight look(const Attention& a, int slot) const
    {
        if (!a.mask.data) return 1;
        const int64_t at = sequence * a.mask.batch_stride + a.mask.offset + slot;
        if (a.mask.element_size == 1) return static_cast<const uint8_t*>(a.mask.data)[at];
        return static_cast<const int64_t*>(a.mask.data)[at];
    }

    DS_INLINE float logit(float score, Sight sight) const
    {
        if (kCapsScores) score = soft_cap * (1 - __fdividef(2, __expf(__fdividef(2 * score, soft_cap)) + 1));  // tanh
        return sight ? score : -INFINITY;
    }

    template <typename Put> DS_INLINE void prepare(const Attention& a, int which, bool is_query, bool is_key, Put put) const
    {
        const float* head = this->given(a, which);
        const auto get = [&](int i, float (&value)[1]) { value[0] = head[i]; };
        prepare_head<1>(a, this->index, is_query, is_key, kWarp, get, [&](int i, float (&value)[1]) { put(i, value[0]); });
    }

    static DS_INLINE void write(const Attention& a, int index, int i, float value)
    {
        kernels::write<1>(a.out, FusedText::first_output(a, index) + i, {value});
    }
};

// A block takes one head of several tokens.
template <typename T, int N> __global__ __launch_bounds__(attention::kThreads) void place_prompt_heads(Attention a, Prompt p, int lanes)
{
    const int skipped = p.queries ? 0 : a.heads.queries, heads = a.heads.queries + 2 * a.heads.keys - skipped;
    const int which = skipped + blockIdx.x % heads, key = which - a.heads.queries;
    const int wanted = (blockIdx.x / heads * attention::kThreads + threadIdx.x) / lanes, row = min(wanted, a.batch - 1);
    const bool is_query = key < 0, is_key = !is_query && key < a.heads.keys;
    const FusedText<T> text(a, row, is_query ? 0 : key % a.heads.keys, 0);
    T* target = is_query ? static_cast<T*>(p.queries) + (int64_t(row) * a.heads.queries + which) * a.heads.padded_size()
                         : (is_key ? text.keys : text.values) + text.offset(a, text.end);
    const auto get = [&](int i, float (&values)[N]) {
        const int column = which * a.heads.size + i;
        const Output<N> output(p.qkv, true, row, column);
        read(p.sums, p.qkv.linear, row, place_of(p.qkv.linear, column), values);
#pragma unroll
        for (int n = 0; n < N; n++) values[n] += output.bias[n];
    };
    prepare_head<N>(a, row, is_query, is_key, lanes, get, [&](int i, float (&values)[N]) {
        if (row == wanted) store(target + i, values);
    });
}

__global__ __launch_bounds__(kLargestHead) void rotary_angles(Frequencies f, float* cosines, float* sines)
{
    const float frequency = read(f.frequencies.data, f.frequencies.type, threadIdx.x % (blockDim.x / 2));
    const float angle = (f.positions[int64_t(blockIdx.x) * f.position_stride] + f.position_offset) * frequency;
    cosines[blockIdx.x * blockDim.x + threadIdx.x] = cosf(angle) * f.scale;
    sines[blockIdx.x * blockDim.x + threadIdx.x] = sinf(angle) * f.scale;
}

}  // namespace

Rotary make_rotary(const Frequencies& given, int batch, float* table, Stream stream)
{
    float* sines = table + batch * given.size;
    platform::launch(rotary_angles, dim3(batch), given.size, 0, stream, given, table, sines);
    return {table, sines, Type::Float32, given.size, given.size};
}

void place_prompt(const Attention& a, const Prompt& p, Stream stream)
{
    const bool in_runs = a.heads.size % (2 * kRun) == 0 && a.rotary.size % (2 * kRun) == 0 && outputs_come_in_runs(p.qkv.linear) &&
                         are_aligned(a.rotary.cos, a.rotary.sin, a.heads.query_norm.gain, a.heads.key_norm.gain);
    int lanes = 1;
    while (lanes < kWarp && lanes * (in_runs ? kRun : 1) < a.heads.size) lanes *= 2;
    const dim3 grid(ceil_div(a.batch, attention::kThreads / lanes) * ((p.queries ? a.heads.queries : 0) + 2 * a.heads.keys));
    dispatch(a.cache.type, [&](auto element) {
        using T = decltype(element);
        platform::launch(in_runs ? place_prompt_heads<T, kRun> : place_prompt_heads<T, 1>, grid, attention::kThreads, 0, stream, a, p,
                         lanes);
    });
}

AttentionVariant attention_variant(const Attention& a)
{
    static_assert(attention::kThreads / (kLargestHead / attention::kSlice) * attention::kDeepest == kKeysOfOneVariant);
    const attention::Plan plan = attention::flat_plan(a, a.tokens);
    return {plan.splits > 1, plan.groups(a.heads, a.batch)};
}

void attend(const Attention& a, Stream stream)
{
    using namespace attention;
    const Plan plan = flat_plan(a, a.tokens);
    dispatch(a.cache.type, [&](auto element) {
        using Plain = FusedText<decltype(element)>;
        using Capped = FusedText<decltype(element), true>;
        if (a.heads.soft_cap) (plan.groups(a.heads, a.batch) ? launch<Capped, kGroup> : launch<Capped, 1>)(a, plan, stream);
        else (plan.groups(a.heads, a.batch) ? launch<Plain, kGroup> : launch<Plain, 1>)(a, plan, stream);
    });
}

}  // namespace ds_rocm_compat::kernels
