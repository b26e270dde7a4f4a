// Group-wise int8 and int4 quantization. DeepSpeed's kernels serve fp16 in groups of whole vectors, up to a
// size; beyond that they never launch, or run past the end. Ours serve the rest.
#pragma once

#include "../../kernels/quantize/quantize.h"
#include "../rows.h"

namespace ds_rocm_compat::quantizer {

using Type = ::quantize::Type;

inline void check_format(const Call& call, int64_t elements, int groups, int bits)
{
    call.require(bits == 4 || bits == 8, "it serves 4 and 8 bits, not ", bits);
    call.require(groups > 0 && elements > 0 && elements % groups == 0, elements, " elements do not divide into ", groups, " groups");
    call.require(bits == 8 || elements / groups % 2 == 0, "4-bit groups must have an even size, not ", elements / groups);
}

inline bool fits_kernel(const Call& call, int64_t group_size, int64_t largest)
{
    return call.options().dtype() == at::kHalf && call.vectorises(group_size) && group_size <= largest;
}

// Codes that a caller gave, with their parameters.
struct Given {
    Tensor codes, parameters;
    kernels::Codes layout;

    Given(const Call& call, const Tensor& input, const Tensor& given, int groups, int bits, Type type)
    {
        const int64_t elements = input.numel() * (bits == 4 ? 2 : 1), count = groups * (type == Type::Symmetric ? 1 : 2);
        check_format(call, elements, groups, bits);
        call.require(given.numel() == count, groups, " groups need ", count, " parameters, not ", given.numel());
        call.require(elements / groups <= INT32_MAX, "the groups are too large");
        codes = call.aligned(call.check(input, "input", at::kChar)), parameters = call.aligned(call.check(given, "params", at::kFloat));
        layout = {pointer<int8_t>(codes), pointer<float>(parameters), bits, type == Type::Symmetric, elements / groups};
    }
};

// {codes of this shape, a row of scale (and offset) for each group}. `e` says what to encode.
inline std::vector<Tensor> encode(const Call& call, kernels::Encoding e, at::IntArrayRef shape, int groups, int bits, Type type)
{
    const Tensor codes = empty_on_gpu(shape, at::kChar);
    const int64_t elements = codes.numel() * (bits == 4 ? 2 : 1);
    check_format(call, elements, groups, bits);
    const Tensor parameters = empty_on_gpu({groups, type == Type::Symmetric ? 1 : 2}, at::kFloat);
    e.groups = groups, e.codes = {pointer<int8_t>(codes), pointer<float>(parameters), bits, type == Type::Symmetric, elements / groups};
    launch(e, stream());
    return {codes, parameters};
}

inline std::vector<Tensor> quantize(Tensor& input, int groups, int bits, Type type)
{
    const Call call("quantize", input);
    check_format(call, input.numel(), groups, bits);
    call.require(bits == 8 || call.width() % 2 == 0, "4-bit rows must have an even width, not ", call.width());
    Tensor values = call.input();
    const int64_t size = input.numel() / groups;
    if (size > 128 && fits_kernel(call, size, 16384)) return ::quantize_kernel(values, groups, bits, type);
    return encode(call, {.values = array(values)}, with_width(input, call.width() * bits / 8), groups, bits, type);
}

inline Tensor dequantize(ScalarType dtype, Tensor& input, Tensor& parameters, int groups, int bits, Type type)
{
    const Call call("dequantize", input, dtype);
    const Given given(call, input, parameters, groups, bits, type);
    const Tensor values = call.empty(with_width(input, call.width() * 8 / bits));
    kernels::decode(given.layout, groups, array(values), stream());
    return values;
}

// Unsigned codes: code / scale + minimum.
template <int bits> Tensor dequantize_unsigned(Tensor& input, Tensor& scales, Tensor& minima, int groups, int size)
{
    const Call call("dequantize_to_half", input, at::kHalf);
    call.require(groups > 0 && size > 0 && input.numel() * 8 == int64_t(groups) * size * bits, input.numel(), " bytes are not ", groups,
                 " groups of ", size);
    Tensor codes = call.aligned(call.check(input, "input", at::kByte));
    Tensor scale = call.vector(scales, "scale", groups), minimum = call.vector(minima, "min_value", groups);
    const auto upstream = bits == 4 ? ::dequantize_int4_to_half_experimental : ::dequantize_int8_to_half_experimental;
    if (groups >= 32 && input.numel() < INT32_MAX / 2 && call.vectorises(size)) return upstream(codes, scale, minimum, groups, size);

    if (bits == 4) codes = at::cat({codes.div(16, "floor").unsqueeze(-1), codes.bitwise_and(15).unsqueeze(-1)}, -1);
    return codes.view({groups, size}).div(scale.to(at::kFloat).view({groups, 1})).add(minimum.view({groups, 1})).to(at::kHalf);
}

}  // namespace ds_rocm_compat::quantizer
