// transformer_inference's softmax, attention and rotary embedding, on our own kernels.
#pragma once

#include "../../kernels/attention/attention.h"
#include "../attention.h"
#include "../copies.h"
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

// The heads of [batch, tokens, queries, keys and values].
class Context {
public:
    Context(const Call& call, int heads, int kv_heads, float scale, int rotary_size, bool rotate_half, bool rotate_every_two, float theta)
        : call_(call),
          qkv_(call.input()),
          heads_{heads, kv_heads > 0 ? kv_heads : heads, 0, scale},
          turn_{rotate_half || rotate_every_two ? std::max(rotary_size, 0) : 0, rotate_half, theta}
    {
        call.require(
            qkv_.dim() == 3 && qkv_.numel() && heads > 0 && heads % heads_.keys == 0 && call.width() % (heads + 2 * heads_.keys) == 0,
            "shape ", qkv_.sizes(), " does not split into ", heads, " query heads and ", heads_.keys, " key and value heads");
        batch_ = qkv_.size(0), tokens_ = qkv_.size(1), heads_.size = call.width() / (heads + 2 * heads_.keys);
        call.require(turn_.size % 2 == 0 && turn_.size <= heads_.size, "rotary_dim must be even and at most the head size, ", heads_.size);
        call.require(!turn_.size || rotate_half != rotate_every_two, "rotate_half and rotate_every_two exclude each other");
    }

    // Appends to the cache, and gives the result, the keys and the values.
    std::vector<Tensor> run(LayerCache& cache, Visibility visibility, Tensor positions = {}) const
    {
        if (!turn_.size) positions.reset();
        if (positions.defined())
            positions = call_.check(positions.to(at::kLong), "position_ids", at::kLong).expand({batch_, tokens_}).contiguous();
        cache.reserve(call_, batch_, heads_.keys, heads_.size, tokens_);
        visibility.first_query = cache.length, cache.length += tokens_;
        const Sight sight = sight_of(call_, visibility, {batch_, heads_.queries, tokens_, cache.length});
        const bool fits_kernel = tokens_ == 1 && heads_.size % kernels::kHeadAlignment == 0 && heads_.size <= kernels::kLargestHead;
        const Tensor keys = cache.keys(), values = cache.values();
        if (fits_kernel) return {of_one_token(cache, sight, pointer<int64_t>(positions)), keys, values};
        const Tensor given[] = {part(0), part(1), part(2)}, query = turn_.size ? call_.empty(given[0].sizes()) : given[0];
        const int past = visibility.first_query;
        kernels::place({call_.type(),
                        {turn_.size ? head_array(given[0]) : kernels::HeadArray{}, head_array(given[1]), head_array(given[2])},
                        {head_array(query), cache.part(0, past), cache.part(1, past)},
                        heads_.queries,
                        heads_.keys,
                        heads_.size,
                        batch_,
                        tokens_,
                        turn_,
                        past,
                        pointer<int64_t>(positions)},
                       stream());
        return {joined(attend(query, keys, values, heads_.scale, sight)), keys, values};
    }

    // For an encoder, which keeps nothing.
    Tensor run_once(const Visibility& visibility) const
    {
        call_.require(!turn_.size, "an encoder has no rotary embedding");
        return joined(
            attend(part(0), part(1), part(2), heads_.scale, sight_of(call_, visibility, {batch_, heads_.queries, tokens_, tokens_})));
    }

private:
    Tensor part(int index) const
    {
        const int64_t first = index ? heads_.queries + (index - 1) * heads_.keys : 0, width = call_.width();
        return view_of(qkv_, {batch_, index ? heads_.keys : heads_.queries, tokens_, heads_.size}, {tokens_ * width, heads_.size, width, 1},
                       first * heads_.size);
    }

    Tensor joined(const Tensor& by_head) const
    {
        const int64_t width = heads_.queries * heads_.size;
        Tensor by_token = view_of(by_head, {batch_, tokens_, heads_.queries, heads_.size},
                                  {by_head.stride(0), by_head.stride(2), by_head.stride(1), by_head.stride(3)});
        if (!by_token.is_contiguous())
            by_token = padded_copy(call_, by_token, by_token.sizes(), by_token.strides(), heads_.queries, heads_.size);
        return view_of(by_token, {batch_, tokens_, width}, {tokens_ * width, width, 1});
    }

    // In one launch, as on the fused route.
    Tensor of_one_token(const LayerCache& cache, const Sight& sight, const int64_t* positions) const
    {
        const Tensor output = call_.empty({batch_, 1, heads_.queries * heads_.size});
        const kernels::Cache slots{
            cache.part(0).data,   cache.part(1).data, call_.type(), int(cache.store.size(3)), int(std::max<int64_t>(sight.first_key, 0)),
            int(cache.length - 1)};
        kernels::LayerAttention attention{heads_, turn_,      positions,   slots, Sight::addend(sight.mask), Sight::addend(sight.alibi),
                                          batch_, data(qkv_), data(output)};
        const Tensor workspace = needs_workspace(attention) ? call_.floats(workspace_floats(heads_, batch_)) : Tensor();
        attention.workspace = pointer<float>(workspace);
        kernels::attend(attention, stream());
        return output;
    }

    const Call& call_;
    Tensor qkv_;
    kernels::Heads heads_;
    kernels::Turn turn_;
    int batch_, tokens_;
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
    const Context context(call, heads, kv_heads, norm_factor * norm_factor, rotary_size, rotate_half, rotate_every_two, rope_theta);
    LayerCache cache = qkv.size(1) > 1 ? LayerCache{} : layer_caches[layer];  // a call that fails changes nothing
    std::vector<Tensor> results = context.run(cache, {mask, alibi, triangular, 0, local, window});
    layer_caches[layer] = cache;
    return results;
}

// The same for models/injected/layer.py, on the caller's keys and values. An encoder gets only the result.
inline std::vector<Tensor> attend_in_layer(Tensor& qkv, const std::optional<Tensor>& mask, const std::optional<Tensor>& keys,
                                           const std::optional<Tensor>& values, bool may_append, const std::optional<Tensor>& positions,
                                           bool is_decoder, bool causal, int window, int heads, float scale, int rotary_size,
                                           bool rotate_half, bool rotate_every_two, float rope_theta)
{
    const Call call("attention", qkv);
    const Context context(call, heads, heads, scale, rotary_size, rotate_half, rotate_every_two, rope_theta);
    const Tensor none, added = mask.value_or(none);
    const Visibility visibility{added, none, causal, 0, window > 0, window};
    if (!is_decoder) return {context.run_once(visibility)};
    LayerCache cache = keys && values ? borrowed(*keys, *values, may_append) : LayerCache{};
    return context.run(cache, visibility, positions.value_or(none));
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
