// Attention for many queries, on the matrix cores. Its memory grows with the keys, and not with their square.
#pragma once

#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/version.h>

#include "../kernels/attention/softmax.h"
#include "call.h"

namespace ds_rocm_compat {

// Query i sees the keys from first_key + i to last_key + i. The two tensors are undefined, or broadcast to the scores.
struct Sight {
    int64_t first_key, last_key;
    Tensor mask, alibi;

    // Of some queries, and the keys from `key` on.
    kernels::Softmax of(const Tensor& scores, int64_t row_stride, int64_t query, int64_t key, float scale = 1) const
    {
        return {array(scores),
                row_stride,
                addend(mask, query, key),
                addend(alibi, query, key),
                scale,
                int(scores.size(0)),
                int(scores.size(1)),
                int(scores.size(2)),
                int(scores.size(3)),
                int(first_key + query - key),
                int(last_key + query - key)};
    }

    // Whether this dimension of the scores tells what is added to them.
    bool varies_along(int dimension) const
    {
        return (mask.defined() && stride_of(mask, dimension)) || (alibi.defined() && stride_of(alibi, dimension));
    }

    static int64_t stride_of(const Tensor& t, int dimension) { return t.size(dimension) > 1 ? t.stride(dimension) : 0; }

    static kernels::Addend addend(const Tensor& t, int64_t query = 0, int64_t key = 0)
    {
        if (!t.defined()) return {};
        const auto stride = [&](int dimension) { return stride_of(t, dimension); };
        return {pointer<char>(t) + (query * stride(2) + key * stride(3)) * t.element_size(), stride(0), stride(1), stride(2), stride(3)};
    }
};

namespace attention {

constexpr int64_t kQueriesAtOnce = 512, kQueriesAtOnceIfFused = 1024;

// Rows start at multiples of 16 elements, as the libraries' fast kernels want them.
inline Tensor scores_for(const Tensor& like, int64_t batch, int64_t heads, int64_t queries, int64_t keys)
{
    const int64_t row = (keys + 15) / 16 * 16;
    const Tensor padded = empty_on_gpu({batch, heads, queries, row}, like.scalar_type());
    return view_of(padded, {batch, heads, queries, keys}, padded.strides());
}

// Keys and values are [batch * key heads, keys, head size]. The queries that share them go through one product.
inline Tensor by_products(const Tensor& query, const Tensor& keys, const Tensor& values, float scale, const Sight& sight,
                          int64_t first_query, int64_t first_key)
{
    const Tensor scores = scores_for(query, query.size(0), query.size(1), query.size(2), keys.size(1));
    const int64_t rows = query.size(0) * query.size(1) * query.size(2) / keys.size(0), row = scores.stride(2);
    const Tensor grouped = view_of(scores, {keys.size(0), rows, keys.size(1)}, {rows * row, row, 1});
    grouped.baddbmm_(query.reshape({keys.size(0), -1, query.size(3)}), keys.transpose(1, 2), 0, scale);
    kernels::softmax(sight.of(scores, scores.stride(2), first_query, first_key), stream());
    return at::bmm(grouped, values).view(query.sizes());
}

inline Tensor by_fused(const Tensor& query, const Tensor& keys, const Tensor& values, float scale, const Sight& sight, int64_t first_query,
                       int64_t first_key)
{
    const int64_t queries = query.size(2), count = keys.size(2);
    const bool sees_all = sight.first_key + first_query + queries - 1 <= first_key && sight.last_key + first_query >= first_key + count - 1;
    const Tensor added = scores_for(query, sight.varies_along(0) ? query.size(0) : 1, sight.varies_along(1) ? query.size(1) : 1,
                                    sight.varies_along(2) || !sees_all ? queries : 1, count);
    kernels::write_addends(sight.of(added, added.stride(2), first_query, first_key), stream());
    return at::scaled_dot_product_attention(query, keys, values, added, 0, false, scale);
}

// Takes `step` queries at a time, with the keys that they can see.
inline Tensor in_parts(decltype(by_fused)* method, int64_t step, const Tensor& query, const Tensor& keys, const Tensor& values, float scale,
                       const Sight& sight)
{
    const int64_t queries = query.size(2), count = keys.size(-2);
    const auto part = [&](int64_t first, int64_t end) {
        const int64_t first_key = std::clamp<int64_t>(sight.first_key + first, 0, count - 1);
        const int64_t end_key = std::clamp<int64_t>(sight.last_key + end, first_key + 1, count);
        const auto cut = [](const Tensor& t, int64_t from, int64_t to) { return to - from == t.size(-2) ? t : t.slice(-2, from, to); };
        return method(cut(query, first, end), cut(keys, first_key, end_key), cut(values, first_key, end_key), scale, sight, first,
                      first_key);
    };
    if (queries <= step) return part(0, queries);
    const Tensor output = at::empty({query.size(0), queries, query.size(1), query.size(3)}, query.options()).transpose(1, 2);
    // The longest first, so that the allocator can give the others its memory.
    for (int64_t first = (queries - 1) / step * step; first >= 0; first -= step)
        output.slice(2, first, first + step).copy_(part(first, std::min(first + step, queries)));
    return output;
}

// Else torch would hold all the scores at once, in fp32. A Radeon has no fused attention with older releases.
inline bool is_fused(const Tensor& query, const std::optional<Tensor>& mask, bool causal)
{
    constexpr int64_t kMath = 0;  // of SDPBackend, whose header has moved
    return at::_fused_sdp_choice(query, query, query, mask, 0, causal) > kMath;
}

// What AOTriton, the fused attention of ROCm's torch, is known to get wrong. docs/support.md has the reports.
inline bool fused_would_be_wrong(const Tensor& query, const Sight& sight)
{
    constexpr bool kHasOneMaskForABatch = TORCH_VERSION_MAJOR == 2 && (TORCH_VERSION_MINOR == 5 || TORCH_VERSION_MINOR == 6);
    return (kHasOneMaskForABatch && sight.varies_along(0)) || query.size(3) > 256;
}

}  // namespace attention

// All are [batch, heads, tokens, head size]. Keys and values may have fewer heads.
inline Tensor attend(const Tensor& query, Tensor keys, Tensor values, float scale, const Sight& sight)
{
    using namespace attention;
    const int64_t queries = query.size(2), count = keys.size(2), group = query.size(1) / keys.size(1);
    // Releases of torch disagree on what `is_causal` means unless the scores are square.
    const bool causal = sight.last_key == 0 && queries == count;
    const bool is_plain =
        !sight.mask.defined() && !sight.alibi.defined() && sight.first_key + queries - 1 <= 0 && (causal || sight.last_key >= count - 1);
    const bool fused = !fused_would_be_wrong(query, sight) &&
                       is_fused(query, is_plain ? std::optional<Tensor>() : scores_for(query, 1, 1, 1, queries), is_plain && causal);
    if (!fused) keys = keys.flatten(0, 1), values = values.flatten(0, 1);
    else if (group > 1) keys = keys.repeat_interleave(group, 1), values = values.repeat_interleave(group, 1);
    if (fused && values.stride(2) != values.size(3)) values = values.contiguous();  // AOTriton has misread gaps between tokens
    if (fused && is_plain) return at::scaled_dot_product_attention(query, keys, values, {}, 0, causal, scale);
    return in_parts(fused ? by_fused : by_products, fused ? kQueriesAtOnceIfFused : kQueriesAtOnce, query, keys, values, scale, sight);
}

}  // namespace ds_rocm_compat
