// transformer_inference's softmax, attention and rotary embedding, on our own kernels.
#pragma once

#include "../rows.h"
#include "kv_cache.h"

namespace ds_rocm_compat::inference {

// Which keys a query sees. DeepSpeed passes a one-dimensional placeholder for an absent tensor.
struct Visibility {
    const Tensor &mask, &alibi;
    bool causal;
    int64_t first_query;  // the position of query 0, as `causal` counts it
    bool local;
    int64_t window;
    int64_t head_offset = 0, ranks = 1;  // `alibi` holds the heads of every rank
};

inline Tensor broadcast_mask(const Call& call, Tensor mask, const Tensor& scores)
{
    if (mask.dim() < 2) return {};
    call.require(mask.is_floating_point() || mask.scalar_type() == at::kBool, "the mask must be additive or boolean, not ",
                 mask.scalar_type());
    while (mask.dim() < 4) mask = mask.unsqueeze(1);
    bool fits = mask.dim() == 4 && mask.size(3) >= scores.size(3);  // transformers adds spare columns
    for (int i = 0; i < 3; i++) fits = fits && (mask.size(i) == 1 || mask.size(i) == scores.size(i));
    call.require(fits, "a mask of shape ", mask.sizes(), " does not fit scores of shape ", scores.sizes());
    const Tensor typed = mask.narrow(3, 0, scores.size(3)).to(scores.scalar_type());
    return call.check(mask.is_floating_point() ? typed : typed.log(), "the mask").expand(scores.sizes());
}

inline Tensor broadcast_alibi(const Call& call, const Visibility& v, const Tensor& scores)
{
    if (v.alibi.dim() < 2) return {};
    const int64_t batch = scores.size(0), heads = scores.size(1), keys = scores.size(3);
    call.require(v.alibi.numel() == batch * heads * v.ranks * keys && v.head_offset >= 0 && v.head_offset + heads <= heads * v.ranks,
                 "alibi of shape ", v.alibi.sizes(), " does not fit scores of shape ", scores.sizes());
    const Tensor typed = call.check(v.alibi.to(scores.scalar_type()), "alibi");
    return typed.reshape({batch, -1, 1, keys}).narrow(1, v.head_offset, heads).expand(scores.sizes());
}

inline void softmax_in_place(const Call& call, const Tensor& scores, const Visibility& v, float scale)
{
    if (!scores.numel()) return;
    call.require(!v.local || v.window > 0, "the window of local attention must be positive");
    const Tensor mask = broadcast_mask(call, v.mask, scores), alibi = broadcast_alibi(call, v, scores);
    const int64_t queries = scores.size(2), keys = scores.size(3);
    const int64_t first_key = v.local ? keys - queries - v.window + 1 : -queries, last_key = v.causal ? v.first_query : keys;
    call.dispatch([&](auto type) {
        using T = decltype(type);
        const auto addend = [](const Tensor& t) {
            return t.defined() ? Addend<T>{pointer<T>(t), t.stride(0), t.stride(1), t.stride(2), t.stride(3)} : Addend<T>{};
        };
        launch(Softmax<T>{pointer<T>(scores), addend(mask), addend(alibi), scale, scores.size(0), scores.size(1), queries, keys, first_key,
                          last_key},
               stream());
    });
}

inline Tensor softmax(ScalarType dtype, Tensor& scores, Tensor& mask, Tensor& alibi, bool triangular, bool /*recompute*/, bool local,
                      int window, bool /*async_op*/, float layer_scale, int head_offset, int mp_size)
{
    const Call call("softmax", scores, dtype);
    call.require(scores.dim() == 4, "scores must be [batch, heads, queries, keys], not ", scores.sizes());
    const Tensor result = call.check(scores, "scores").contiguous();
    softmax_in_place(call, result, {mask, alibi, triangular, 0, local, window, head_offset, mp_size}, layer_scale);
    return result;
}

// All of [batch, heads, tokens, head size].
inline Tensor attend(const Call& call, const Tensor& query, const Tensor& keys, const Tensor& values, float scale,
                     const Visibility& visibility)
{
    const Tensor scores = at::empty({query.size(0), query.size(1), query.size(2), keys.size(2)}, call.options());
    scores.flatten(0, 1).baddbmm_(query.flatten(0, 1), keys.flatten(0, 1).transpose(1, 2), 0, scale);
    softmax_in_place(call, scores, visibility, 1);
    Tensor output = at::empty(query.flatten(0, 1).sizes(), call.options());
    return at::bmm_out(output, scores.flatten(0, 1), values.flatten(0, 1)).view(query.sizes());
}

// DeepSpeed 0.15.2 added three arguments that only other accelerators read.
template <typename... Unused>
std::vector<Tensor> softmax_context(ScalarType dtype, Tensor& qkv, Tensor& mask, int rotary_size, bool rotate_half, bool rotate_every_two,
                                    int heads, int kv_heads, float norm_factor, bool triangular, bool local, int window,
                                    bool /*no_masking*/, unsigned layer, unsigned /*layers*/, Tensor& alibi, float rope_theta,
                                    const Unused&...)
{
    static_assert(sizeof...(Unused) == 0 || sizeof...(Unused) == 3, "softmax_context has arguments that ds-rocm-compat does not know");
    const Call call("softmax_context", qkv, dtype);
    if (kv_heads <= 0) kv_heads = heads;
    call.require(qkv.dim() == 3 && qkv.numel() && heads > 0 && heads % kv_heads == 0 && call.width() % (heads + 2 * kv_heads) == 0,
                 "shape ", qkv.sizes(), " does not split into ", heads, " query heads and ", kv_heads, " key and value heads");
    const int batch = qkv.size(0), tokens = qkv.size(1), head_size = call.width() / (heads + 2 * kv_heads);
    if (rotary_size < 0 || !(rotate_half || rotate_every_two)) rotary_size = 0;
    call.require(rotary_size % 2 == 0 && rotary_size <= head_size, "rotary_dim must be even and at most the head size, ", head_size);
    call.require(!rotary_size || rotate_half != rotate_every_two, "rotate_half and rotate_every_two exclude each other");

    LayerCache cache = loan ? loan->cache : tokens > 1 ? LayerCache{} : layer_caches[layer];  // a call that fails changes nothing
    Tensor positions;
    if (loan && loan->positions && rotary_size)
        positions = call.check(loan->positions->to(at::kLong), "position_ids", at::kLong).expand({batch, tokens}).contiguous();
    cache.reserve(call, batch, heads, head_size, tokens);
    const int past = cache.length;
    const Tensor input = call.input(), query = at::empty({batch, heads, tokens, head_size}, call.options());
    call.dispatch([&](auto type) {
        using T = decltype(type);
        T* keys = pointer<T>(cache.store);
        launch(SplitHeads<T>{pointer<T>(query), keys, keys + cache.store.stride(0), pointer<T>(input), pointer<int64_t>(positions), batch,
                             tokens, heads, kv_heads, head_size, past, int(cache.store.size(3)), rotary_size, rotate_half, rope_theta},
               stream());
    });
    cache = {cache.store, past + tokens};
    const Tensor keys = cache.keys(), values = cache.values();
    const Tensor context =
        attend(call, query, keys, values, norm_factor * norm_factor, {mask, alibi, loan ? loan->causal : triangular, past, local, window});
    if (!loan) layer_caches[layer] = cache;
    return {context.transpose(1, 2).reshape({batch, tokens, heads * head_size}).contiguous(), keys, values};
}

// Gives softmax_context the argument list that this release's own has.
template <typename Upstream> struct SoftmaxContext;

template <typename Result, typename... Arguments> struct SoftmaxContext<Result(Arguments...)> {
    template <typename T> static Result call(Arguments... arguments) { return softmax_context(dtype_of<T>, arguments...); }
};

// Despite its name, fp16 attention with no cache. The tensors have the shape [batch, tokens, width],
// but their memory is ordered by head, and that of the keys is transposed.
inline std::vector<Tensor> softmax_context_int8(ScalarType dtype, Tensor& query, Tensor& keys, Tensor& /*new_keys*/, Tensor& mask,
                                                Tensor& values, Tensor& new_values, int heads, float scale, bool /*merging*/,
                                                bool triangular, bool local, int window, bool /*no_masking*/)
{
    const Call call("softmax_context_int8", query, dtype);
    call.require(query.dim() == 3 && values.dim() == 3 && heads > 0 && call.width() % heads == 0, "shape ", query.sizes(),
                 " does not split into ", heads, " heads");
    const int64_t batch = query.size(0), length = values.size(1), size = call.width() / heads;
    const bool is_prompt = new_values.dim() < 2 || new_values.size(1) == 0;
    const Tensor no_alibi = at::empty({0}, call.options());
    return {attend(call, call.input().view({batch, heads, -1, size}),
                   call.vector(keys, "prev_key", values.numel()).view({batch, heads, size, length}).transpose(2, 3),
                   call.shaped(values, "prev_value", {batch, length, call.width()}).view({batch, heads, length, size}), scale,
                   {mask, no_alibi, triangular && is_prompt, 0, local, window}),
            keys, values};
}

// In place. The memory of both is [batch, heads, tokens, head size]. The query has that shape, or [batch, tokens, width].
inline std::vector<Tensor> apply_rotary_pos_emb(Tensor& query, Tensor& key, unsigned rotary_size, unsigned offset, unsigned heads,
                                                bool rotate_half, float rope_theta)
{
    const Call call("apply_rotary_pos_emb", query);
    const bool by_head = query.dim() == 4;
    call.require(query.numel() && (by_head || (query.dim() == 3 && heads > 0 && call.width() % heads == 0)), "shape ", query.sizes(),
                 " does not split into ", heads, " heads");
    const int64_t tokens = query.size(-2), size = by_head ? call.width() : call.width() / heads, planes = query.numel() / (tokens * size),
                  half = rotary_size / 2;
    call.require(rotary_size % 2 == 0 && rotary_size <= size, "rotary_dim must be even and at most the head size, ", size);
    call.require(key.numel() >= query.numel() && key.numel() % (planes * size) == 0, "a key of shape ", key.sizes(),
                 " does not fit a query of shape ", query.sizes());
    const auto floats = call.options().dtype(at::kFloat);
    const Tensor angles =
        at::arange(int64_t(offset), offset + tokens, floats).unsqueeze(1).div(at::pow(rope_theta, at::arange(half, floats).div(half)));
    std::vector<Tensor> rotated{call.check(query, "query").contiguous(), call.check(key, "key").contiguous()};
    for (const Tensor& tensor : rotated) {
        const Tensor part = tensor.view({planes, -1, size}).narrow(1, 0, tokens).narrow(2, 0, rotary_size);
        const Tensor a = rotate_half ? part.slice(2, 0, half) : part.slice(2, 0, rotary_size, 2);
        const Tensor b = rotate_half ? part.slice(2, half) : part.slice(2, 1, rotary_size, 2);
        const Tensor new_a = a.mul(angles.cos()).sub(b.mul(angles.sin()));
        b.copy_(b.mul(angles.cos()).add(a.mul(angles.sin())));
        a.copy_(new_a);
    }
    return rotated;
}

}  // namespace ds_rocm_compat::inference
