// The quantized halves of ZeRO++'s gradient exchange.
#pragma once

#include "integer.h"

namespace ds_rocm_compat::quantizer {

// Orders the groups for an exchange within each node, and then between nodes.
inline kernels::Encoding swizzled(const Call& call, const Tensor& values, int groups, int bits, int stages, int nodes, int devices)
{
    check_format(call, values.numel(), groups, bits);
    call.require(stages > 0 && nodes > 0 && devices > 0 && groups % (int64_t(stages) * nodes * devices) == 0, groups,
                 " groups do not divide among ", stages, " stages, ", nodes, " nodes and ", devices, " devices");
    return {.values = array(values), .stages = stages, .nodes = nodes, .devices = devices};
}

inline std::vector<Tensor> swizzle_quant(Tensor& input, int groups, int bits, Type type, int stages, int nodes, int devices)
{
    const Call call("swizzle_quant", input);
    Tensor values = call.input();
    const kernels::Encoding e = swizzled(call, values, groups, bits, stages, nodes, devices);
    if (fits_kernel(call, input.numel() / groups, 40960)) return ::ds_swizzle_quant(values, groups, bits, type, stages, nodes, devices);
    return encode(call, e, {input.numel() * bits / 8}, groups, bits, type);
}

inline kernels::Encoding summed(const Call& call, const Given& given, int groups, int devices)
{
    call.require(devices > 0 && groups % devices == 0 && call.width() % devices == 0, "the input does not divide among ", devices,
                 " devices");
    return {.summed = given.layout, .terms = devices};
}

inline std::vector<Tensor> quantized_reduction(Tensor& input, Tensor& parameters, int in_groups, int out_groups, int bits, Type type,
                                               int devices)
{
    const Call call("quantized_reduction", input, at::kHalf);
    Given given(call, input, parameters, in_groups, bits, type);
    const kernels::Encoding e = summed(call, given, in_groups, devices);
    // Upstream's kernel loads `bits` bytes at a time, 12 times per thread at most, and misplaces asymmetric parameters.
    const bool divides =
        out_groups > 0 && input.numel() % (int64_t(in_groups) * bits) == 0 && input.numel() % (int64_t(devices) * out_groups * bits) == 0;
    if (divides && type == Type::Symmetric && input.numel() < INT32_MAX / 2 && input.numel() / devices / out_groups <= 12 * 1024 * bits)
        return ::quantized_reduction(given.codes, given.parameters, in_groups, out_groups, bits, type, devices);
    return encode(call, e, with_width(input, call.width() / devices), out_groups, bits, type);
}

// LoCo: adds the error that earlier steps left, and updates it in place as a running mean.
inline std::vector<Tensor> encode_with_feedback(kernels::Encoding e, at::IntArrayRef shape, Tensor& error, float beta, int groups, int bits,
                                                Type type)
{
    const Call call("loco quantization", error);
    const Tensor errors = call.vector(error, "error_feedback", c10::multiply_integers(shape) * 8 / bits);
    e.error = array(errors), e.beta = beta;
    std::vector<Tensor> result = encode(call, e, shape, groups, bits, type);
    write_back(error, errors);
    return result;
}

inline std::vector<Tensor> loco_swizzle_quant(Tensor& input, Tensor& error, float beta, int groups, int bits, Type type, int stages,
                                              int nodes, int devices)
{
    const Call call("loco_swizzle_quant", input);
    const Tensor values = call.input();
    call.check(error, "error_feedback", error.scalar_type());
    return encode_with_feedback(swizzled(call, values, groups, bits, stages, nodes, devices), {input.numel() * bits / 8}, error, beta,
                                groups, bits, type);
}

inline std::vector<Tensor> loco_quantized_reduction(Tensor& input, Tensor& parameters, Tensor& error, float beta, int in_groups,
                                                    int out_groups, int bits, Type type, int devices)
{
    const Call call("loco_quantized_reduction", input, at::kHalf);
    const Given given(call, input, parameters, in_groups, bits, type);
    const kernels::Encoding e = summed(call, given, in_groups, devices);
    call.check(error, "error_feedback", error.scalar_type());
    return encode_with_feedback(e, with_width(input, call.width() / devices), error, beta, out_groups, bits, type);
}

}  // namespace ds_rocm_compat::quantizer
