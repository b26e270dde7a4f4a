// transformer_inference's softmax, attention and rotary embedding, on our own kernels.
#pragma once

#include "../../kernels/kernels.h"
#include "../attention.h"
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

inline Tensor broadcast_mask(const Call& call, Tensor mask, at::IntArrayRef scores)
{
    if (mask.dim() < 2) return {};
    call.require(mask.is_floating_point() || mask.scalar_type() == at::kBool, "the mask must be additive or boolean, not ",
                 mask.scalar_type());
    while (mask.dim() < 4) mask = mask.unsqueeze(1);
    bool fits = mask.dim() == 4 && mask.size(3) >= scores[3];  // transformers adds spare columns
    for (int i = 0; i < 3; i++) fits = fits && (mask.size(i) == 1 || mask.size(i) == scores[i]);
    call.require(fits, "a mask of shape ", mask.sizes(), " does not fit scores of shape ", scores);
    if (mask.scalar_type() != call.dtype()) mask = mask.is_floating_point() ? mask.to(call.dtype()) : mask.to(call.dtype()).log_();
    return call.check(mask, "the mask");
}

inline Tensor broadcast_alibi(const Call& call, const Visibility& v, at::IntArrayRef scores)
{
    if (v.alibi.dim() < 2) return {};
    const int64_t batch = scores[0], heads = scores[1], keys = scores[3];
    call.require(v.alibi.numel() == batch * heads * v.ranks * keys && v.head_offset >= 0 && v.head_offset + heads <= heads * v.ranks,
                 "alibi of shape ", v.alibi.sizes(), " does not fit scores of shape ", scores);
    return call.check(v.alibi.to(call.dtype()), "alibi").reshape({batch, -1, 1, keys}).narrow(1, v.head_offset, heads);
}

// `scores` is their shape.
inline Sight sight_of(const Call& call, const Visibility& v, at::IntArrayRef scores)
{
    call.require(!v.local || v.window > 0, "the window of local attention must be positive");
    const int64_t queries = scores[2], keys = scores[3];
    return {v.local ? keys - queries - v.window + 1 : -queries, v.causal ? v.first_query : keys, broadcast_mask(call, v.mask, scores),
            broadcast_alibi(call, v, scores)};
}

inline Tensor softmax(ScalarType dtype, Tensor& scores, Tensor& mask, Tensor& alibi, bool triangular, bool /*recompute*/, bool local,
                      int window, bool /*async_op*/, float layer_scale, int head_offset, int mp_size)
{
    const Call call("softmax", scores, dtype);
    call.require(scores.dim() == 4, "scores must be [batch, heads, queries, keys], not ", scores.sizes());
    const Tensor result = call.check(scores, "scores").contiguous();
    if (!result.numel()) return result;
    const Sight sight = sight_of(call, {mask, alibi, triangular, 0, local, window, head_offset, mp_size}, result.sizes());
    kernels::softmax(sight.of(result, result.size(3), 0, 0, layer_scale), stream());
    return result;
}

// One call of softmax_context, once the cache has room for its tokens.
struct Context {
    const Call& call;
    Tensor qkv, positions;
    const LayerCache& cache;
    kernels::Heads heads;
    kernels::Turn turn;
    Sight sight;

    // In one launch, as on the fused route.
    Tensor of_one_token() const
    {
        const int batch = qkv.size(0), last = cache.length - 1;
        const Tensor output = call.empty({batch, 1, heads.queries * heads.size});
        const kernels::Cache slots{cache.part(0).data,
                                   cache.part(1).data,
                                   call.type(),
                                   int(cache.store.size(3)),
                                   int(std::max<int64_t>(sight.first_key, 0)),
                                   last};
        kernels::LayerAttention attention{
            heads,     turn,        pointer<int64_t>(positions), slots, Sight::addend(sight.mask), Sight::addend(sight.alibi), batch,
            data(qkv), data(output)};
        const Tensor workspace = needs_workspace(attention) ? call.floats(workspace_floats(heads, batch)) : Tensor();
        attention.workspace = pointer<float>(workspace);
        kernels::attend(attention, stream());
        return output;
    }

    Tensor of_many_tokens() const
    {
        const int batch = qkv.size(0), tokens = qkv.size(1), past = cache.length - tokens;
        const Tensor query = call.empty({batch, heads.queries, tokens, heads.size});
        const auto given = [&](int head) {
            return kernels::HeadArray{pointer<char>(qkv) + head * heads.size * qkv.element_size(), tokens * call.width(), heads.size,
                                      call.width()};
        };
        kernels::place({call.type(),
                        {given(0), given(heads.queries), given(heads.queries + heads.keys)},
                        {head_array(query), cache.part(0, past), cache.part(1, past)},
                        heads.queries,
                        heads.keys,
                        heads.size,
                        batch,
                        tokens,
                        turn,
                        past,
                        pointer<int64_t>(positions)},
                       stream());
        return attend(query, cache.keys(), cache.values(), heads.scale, sight).transpose(1, 2).reshape({batch, tokens, -1}).contiguous();
    }
};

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
    cache.reserve(call, batch, kv_heads, head_size, tokens);
    const int past = cache.length;
    cache.length += tokens;
    const Context context{
        call,
        call.input(),
        positions,
        cache,
        {heads, kv_heads, head_size, norm_factor * norm_factor},
        {rotary_size, rotate_half, rope_theta},
        sight_of(call, {mask, alibi, loan ? loan->causal : triangular, past, local, window}, {batch, heads, tokens, cache.length})};
    const bool fits_kernel = tokens == 1 && head_size % kernels::kHeadAlignment == 0 && head_size <= kernels::kLargestHead;
    const Tensor output = fits_kernel ? context.of_one_token() : context.of_many_tokens();
    if (!loan) layer_caches[layer] = cache;
    return {output, cache.keys(), cache.values()};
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
    const Tensor no_alibi = call.empty({0}), by_head = call.input().view({batch, heads, -1, size});
    const Sight sight = sight_of(call, {mask, no_alibi, triangular && is_prompt, 0, local, window}, {batch, heads, query.size(1), length});
    const Tensor transposed = call.vector(keys, "prev_key", values.numel()).view({batch * heads, size, length}).transpose(1, 2);
    const Tensor flat = call.shaped(values, "prev_value", {batch, length, call.width()}).view({batch * heads, length, size});
    return {attention::in_parts(attention::by_products, attention::kQueriesAtOnce, by_head, transposed, flat, scale, sight).contiguous(),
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
    const int64_t tokens = query.size(-2), size = by_head ? call.width() : call.width() / heads, planes = query.numel() / (tokens * size);
    call.require(rotary_size % 2 == 0 && rotary_size <= size, "rotary_dim must be even and at most the head size, ", size);
    call.require(key.numel() >= query.numel() && key.numel() % (planes * size) == 0, "a key of shape ", key.sizes(),
                 " does not fit a query of shape ", query.sizes());
    std::vector<Tensor> rotated{call.check(query, "query").contiguous(), call.check(key, "key").contiguous()};
    const kernels::HeadArray queries{data(rotated[0]), 0, tokens * size, size}, keys{data(rotated[1]), 0, key.numel() / planes, size};
    if (rotary_size)
        kernels::place({call.type(),
                        {queries, keys},
                        {queries, keys},
                        int(planes),
                        int(planes),
                        int(rotary_size),
                        1,
                        int(tokens),
                        {int(rotary_size), rotate_half, rope_theta},
                        int(offset)},
                       stream());
    return rotated;
}

}  // namespace ds_rocm_compat::inference
