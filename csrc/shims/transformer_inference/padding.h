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

// Each is [batch, heads, tokens, head size].
inline std::vector<Tensor> lay_out(const Call& call, std::vector<Tensor> parts, bool with_padding)
{
    const Tensor &query = parts[0], &key = parts[1];
    call.require(query.dim() == 4 && key.dim() == 4 && key.sizes() == parts[2].sizes() && key.size(3) == query.size(3),
                 "query, key and value must be [batch, heads, tokens, head size]");
    call.require(!with_padding || key.size(2) <= kPaddedKeys, "keys are padded to ", kPaddedKeys, " tokens, and these have ", key.size(2));
    const int64_t size = with_padding ? padded_head_size(call, query.size(3)) : query.size(3);
    Copier copier;
    std::vector<Tensor> copies;
    for (const Tensor& t : parts)
        copies.push_back(
            copier.add(call, call.check(t, "input"), t.sizes(), t.strides(), with_padding && &t != &query ? kPaddedKeys : t.size(2), size));
    copier.run();
    return copies;
}

inline std::vector<Tensor> add_padding(ScalarType dtype, const Tensor& query, const Tensor& key, const Tensor& value)
{
    return lay_out(Call("add_padding", query, dtype), {query, key, value}, true);
}

inline std::vector<Tensor> pad_transform(ScalarType dtype, Tensor& query, Tensor& key, Tensor& value, int heads, bool with_padding)
{
    const Call call("pad_transform", query, dtype);
    const auto by_head = [&](const Tensor& t) {
        call.require(t.dim() == 3 && heads > 0 && t.size(2) % heads == 0, "shape ", t.sizes(), " does not split into ", heads, " heads");
        const int64_t size = t.size(2) / heads;
        return view_of(t, {t.size(0), heads, t.size(1), size}, {t.stride(0), size * t.stride(2), t.stride(1), t.stride(2)});
    };
    return lay_out(call, {by_head(query), by_head(key), by_head(value)}, with_padding);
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
