// Lays heads out for the flash attention of DeepSpeed's diffusion models, padded with zeros.
#pragma once

#include "linear.h"

namespace ds_rocm_compat::inference {

constexpr int64_t kPaddedKeys = 128;

inline int64_t padded_head_size(const Call& call, int64_t size)
{
    call.require(size <= 128, "heads are padded to at most 128, and these have ", size);
    return size < 32 ? 32 : size < 64 ? 64 : 128;
}

// Of [..., tokens, head size].
inline Tensor pad(const Call& call, const Tensor& heads, int64_t tokens, int64_t head_size)
{
    call.require(heads.size(-2) <= tokens, "keys are padded to ", tokens, " tokens, and these have ", heads.size(-2));
    return at::constant_pad_nd(call.check(heads, "input"), {0, head_size - heads.size(-1), 0, tokens - heads.size(-2)}).contiguous();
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
    const auto by_head = [&](const Tensor& tensor) {
        call.require(tensor.dim() == 3 && heads > 0 && tensor.size(2) % heads == 0, "shape ", tensor.sizes(), " does not split into ",
                     heads, " heads");
        return call.check(tensor, "input").unflatten(2, {heads, -1}).transpose(1, 2);
    };
    if (with_padding) return add_padding(dtype, by_head(query), by_head(key), by_head(value));
    return {by_head(query).contiguous(), by_head(key).contiguous(), by_head(value).contiguous()};
}

inline Tensor linear_layer(ScalarType dtype, Tensor& input, Tensor& weight, Tensor& bias, bool add_bias, bool for_flash_attention,
                           int heads, bool transposed, float /*rope_theta*/)
{
    const Call call("linear_layer", input, dtype);
    Tensor no_scales, output = project(call, call.input(), {weight, no_scales, false, transposed});
    if (add_bias) output = bias_add(dtype, output, bias);
    if (!for_flash_attention) return output;
    call.require(input.dim() == 3 && heads > 0 && output.size(2) % (3 * heads) == 0, "shape ", output.sizes(), " does not split into 3 x ",
                 heads, " heads");
    const Tensor qkv = output.unflatten(2, {3, heads, -1}).permute({2, 0, 3, 1, 4});
    const int64_t size = qkv.size(4);
    return size % 64 ? pad(call, qkv, input.size(1), padded_head_size(call, size)) : qkv.contiguous();
}

}  // namespace ds_rocm_compat::inference
