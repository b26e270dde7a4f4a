// Group-wise int8 and int4 quantization. DeepSpeed's kernels serve fp16 in groups of whole vectors, up to a
// size; beyond that they never launch, or run past the end. Torch's operators serve the rest.
#pragma once

#include "../call.h"

namespace ds_rocm_compat::quantizer {

using Type = ::quantize::Type;

inline void check_format(const Call& call, int64_t elements, int groups, int bits)
{
    call.require(bits == 4 || bits == 8, "it serves 4 and 8 bits, not ", bits);
    call.require(groups > 0 && elements > 0 && elements % groups == 0, elements, " elements do not divide into ", groups, " groups");
}

inline bool fits_kernel(const Call& call, int64_t group_size, int64_t largest)
{
    return call.options().dtype() == at::kHalf && call.vectorises(group_size) && group_size <= largest;
}

// {codes, a row of scale (and offset) for each group}. Of two 4-bit codes, the first is the high half.
inline std::vector<Tensor> quantize(Tensor& input, int groups, int bits, Type type)
{
    const Call call("quantize", input);
    check_format(call, input.numel(), groups, bits);
    call.require(bits == 8 || call.width() % 2 == 0, "4-bit rows must have an even width, not ", call.width());
    Tensor values = call.input();
    const int64_t size = input.numel() / groups;
    if (size > 128 && fits_kernel(call, size, 16384)) return ::quantize_kernel(values, groups, bits, type);

    values = values.view({groups, size}).to(at::kFloat);
    const bool symmetric = type == Type::Symmetric;
    const Tensor highest = (symmetric ? values.abs() : values).amax(1, true), lowest = symmetric ? highest.neg() : values.amin(1, true);
    const Tensor offset = highest.add(lowest).div(2), step = highest.sub(lowest).div(1 << bits).masked_fill(highest.eq(lowest), 1);
    const int limit = 1 << (bits - 1);
    Tensor codes = values.sub(offset).div(step).round().clamp(-limit, limit - 1).to(at::kChar).view(input.sizes());
    if (bits == 4) codes = codes.slice(-1, 0, {}, 2).mul(16).bitwise_or(codes.slice(-1, 1, {}, 2).bitwise_and(15));
    return {codes, symmetric ? step : at::cat({step, offset}, 1)};
}

inline Tensor dequantize(ScalarType dtype, Tensor& input, Tensor& parameters, int groups, int bits, Type type)
{
    const Call call("dequantize", input, dtype);
    const int64_t elements = input.numel() * (bits == 4 ? 2 : 1), columns = type == Type::Symmetric ? 1 : 2;
    check_format(call, elements, groups, bits);
    call.require(parameters.numel() == groups * columns, groups, " groups need ", groups * columns, " parameters, not ",
                 parameters.numel());
    Tensor codes = aligned(call.check(input, "input", at::kChar));
    Tensor rows = aligned(call.check(parameters, "params", at::kFloat)).view({groups, columns});
    if (elements < INT32_MAX / 2 && fits_kernel(call, elements / groups, INT32_MAX))
        return ::dequantize<__half>(codes, rows, groups, bits, type);

    if (bits == 4) codes = at::cat({codes.unsqueeze(-1), codes.mul(16).unsqueeze(-1)}, -1).div(16, "floor").flatten(-2);
    const Tensor values = codes.view({groups, -1}).mul(rows.narrow(1, 0, 1));
    return (columns == 2 ? values.add(rows.narrow(1, 1, 1)) : values).to(dtype).view(codes.sizes());
}

// Unsigned codes: code / scale + minimum.
template <int bits> Tensor dequantize_unsigned(Tensor& input, Tensor& scales, Tensor& minima, int groups, int size)
{
    const Call call("dequantize_to_half", input, at::kHalf);
    call.require(groups > 0 && size > 0 && input.numel() * 8 == int64_t(groups) * size * bits, input.numel(), " bytes are not ", groups,
                 " groups of ", size);
    Tensor codes = aligned(call.check(input, "input", at::kByte));
    Tensor scale = call.vector(scales, "scale", groups), minimum = call.vector(minima, "min_value", groups);
    const auto upstream = bits == 4 ? ::dequantize_int4_to_half_experimental : ::dequantize_int8_to_half_experimental;
    if (groups >= 32 && input.numel() < INT32_MAX / 2 && call.vectorises(size)) return upstream(codes, scale, minimum, groups, size);

    if (bits == 4) codes = at::cat({codes.div(16, "floor").unsqueeze(-1), codes.bitwise_and(15).unsqueeze(-1)}, -1);
    return codes.view({groups, size}).div(scale.to(at::kFloat).view({groups, 1})).add(minimum.view({groups, 1})).to(at::kHalf);
}

}  // namespace ds_rocm_compat::quantizer
