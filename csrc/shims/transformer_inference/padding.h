// Lays heads out for the flash attention of DeepSpeed's diffusion models, padded with zeros.
#pragma once

#include "../copies.h"
#include "linear.h"

namespace ds_rocm_compat::inference {

constexpr int64_t kPaddedKeys = 128;

inline int64_t padded_head_size(const Call& call, int64_t size)
{
    call.require(size <= 128, "heads are padded to at most 128, and these have ", size);
    return size < 32 ? 32 : size < 64 ? 64 : 128;
}

// Of [batch, heads, tokens, head size].
inline Tensor pad(const Call& call, const Tensor& heads, int64_t tokens, int64_t head_size)
{
    call.require(heads.size(2) <= tokens, "keys are padded to ", tokens, " tokens, and these have ", heads.size(2));
    return padded_copy(call, call.check(heads, "input"), heads.sizes(), heads.strides(), tokens, head_size);
}

inline std::vector<Tensor> add_padding(ScalarType dtype, const Tensor& query, const Tensor& key, const Tensor& value)
{
    const Call call("add_padding", query, dtype);
    call.require(query.dim() == 4 && key.dim() == 4 && key.sizes() == value.sizes() && key.size(3) == query.size(3),
                 "query, key and value must be [batch, heads, tokens, head size]");
    const int64_t size = padded_head_size(call, query.size(3));
    return {pad(call, query, query.size(2), size), pad(call, key, kPaddedKeys, size), pad(call, value, kPaddedKeys, size)};
}

inline std::vector<Tensor> pad_transform(ScalarType dtype, Tensor& query, Tensor& key, Tensor& value, int heads, bool with_padding)
{
    const Call call("pad_transform", query, dtype);
    std::vector<Tensor> parts{query, key, value};
    for (Tensor& t : parts) {
        call.require(t.dim() == 3 && heads > 0 && t.size(2) % heads == 0, "shape ", t.sizes(), " does not split into ", heads, " heads");
        const int64_t size = t.size(2) / heads;
        t = view_of(t, {t.size(0), heads, t.size(1), size}, {t.stride(0), size * t.stride(2), t.stride(1), t.stride(2)});
        if (!with_padding) t = pad(call, t, t.size(2), size);
    }
    return with_padding ? add_padding(dtype, parts[0], parts[1], parts[2]) : parts;
}

inline Tensor linear_layer(ScalarType dtype, Tensor& input, Tensor& weight, Tensor& bias, bool add_bias, bool for_flash_attention,
                           int heads, bool transposed, float /*rope_theta*/)
{
    const Call call("linear_layer", input, dtype);
    const Tensor output = project(call, call.input(), {weight, weight, false, transposed}, add_bias ? bias : Tensor());
    if (!for_flash_attention) return output;
    call.require(input.dim() == 3 && heads > 0 && output.size(2) % (3 * heads) == 0, "shape ", output.sizes(), " does not split into 3 x ",
                 heads, " heads");
    const int64_t tokens = output.size(1), width = output.size(2), size = width / 3 / heads;
    return padded_copy(call, output, {3, output.size(0), heads, tokens, size}, {width / 3, tokens * width, size, width, 1}, tokens,
                       size % 64 ? padded_head_size(call, size) : size);
}

}  // namespace ds_rocm_compat::inference
