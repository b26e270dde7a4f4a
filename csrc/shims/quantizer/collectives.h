// The quantized halves of ZeRO++'s gradient exchange.
#pragma once

#include "integer.h"

namespace ds_rocm_compat::quantizer {

// Orders the groups for an exchange within each node, and then between nodes.
inline Tensor swizzled(const Call& call, int groups, int stages, int nodes, int devices)
{
    call.require(stages > 0 && nodes > 0 && devices > 0 && groups % (stages * nodes * devices) == 0, groups, " groups do not divide among ",
                 stages, " stages, ", nodes, " nodes and ", devices, " devices");
    return call.input().view({nodes, devices, stages, -1}).permute({2, 1, 0, 3});
}

inline std::vector<Tensor> swizzle_quant(Tensor& input, int groups, int bits, Type type, int stages, int nodes, int devices)
{
    const Call call("swizzle_quant", input);
    check_format(call, input.numel(), groups, bits);
    Tensor values = call.input();
    const Tensor ordered = swizzled(call, groups, stages, nodes, devices);
    if (fits_kernel(call, input.numel() / groups, 40960)) return ::ds_swizzle_quant(values, groups, bits, type, stages, nodes, devices);
    values = ordered.flatten();
    return quantizer::quantize(values, groups, bits, type);
}

inline Tensor summed(Tensor& input, Tensor& parameters, int groups, int bits, Type type, int devices)
{
    const Call call("quantized_reduction", input, at::kHalf);
    call.require(devices > 0 && groups % devices == 0 && call.width() % devices == 0, "the input does not divide among ", devices,
                 " devices");
    auto sizes = input.sizes().vec();
    sizes.back() = -1;
    return quantizer::dequantize(at::kFloat, input, parameters, groups, bits, type).view({devices, -1}).sum(0).view(sizes);
}

inline std::vector<Tensor> quantized_reduction(Tensor& input, Tensor& parameters, int in_groups, int out_groups, int bits, Type type,
                                               int devices)
{
    const Call call("quantized_reduction", input, at::kHalf);
    check_format(call, input.numel(), std::min(in_groups, out_groups), bits);
    // The kernel loads `bits` bytes at a time, 12 times per thread at most, and misplaces asymmetric parameters.
    const bool divides = devices > 0 && in_groups % devices == 0 && call.width() % devices == 0 &&
                         input.numel() % (int64_t(in_groups) * bits) == 0 && input.numel() % (int64_t(devices) * out_groups * bits) == 0;
    if (divides && type == Type::Symmetric && parameters.numel() == in_groups && input.numel() < INT32_MAX / 2 &&
        input.numel() / devices / out_groups <= 12 * 1024 * bits) {
        Tensor codes = aligned(call.check(input, "input", at::kChar)), scales = aligned(call.check(parameters, "scales", at::kFloat));
        return ::quantized_reduction(codes, scales, in_groups, out_groups, bits, type, devices);
    }
    Tensor sum = summed(input, parameters, in_groups, bits, type, devices);
    return quantizer::quantize(sum, out_groups, bits, type);
}

// LoCo: adds the error that earlier steps left, and updates it in place as a running mean.
inline std::vector<Tensor> quantize_with_feedback(const Tensor& values, Tensor& error, float beta, int groups, int bits, Type type)
{
    const Call call("loco quantization", error);
    call.require(error.numel() == values.numel(), "error_feedback must have ", values.numel(), " elements, not ", error.numel());
    Tensor corrected = values.to(at::kFloat).add(error.reshape(values.sizes()));
    std::vector<Tensor> result = quantizer::quantize(corrected, groups, bits, type);
    const Tensor lost = corrected.sub(quantizer::dequantize(at::kFloat, result[0], result[1], groups, bits, type));
    error.copy_(lost.view(error.sizes()).mul(1 - beta).add(error, beta));
    return result;
}

inline std::vector<Tensor> loco_swizzle_quant(Tensor& input, Tensor& error, float beta, int groups, int bits, Type type, int stages,
                                              int nodes, int devices)
{
    const Call call("loco_swizzle_quant", input);
    check_format(call, input.numel(), groups, bits);
    return quantize_with_feedback(swizzled(call, groups, stages, nodes, devices).flatten(), error, beta, groups, bits, type);
}

inline std::vector<Tensor> loco_quantized_reduction(Tensor& input, Tensor& parameters, Tensor& error, float beta, int in_groups,
                                                    int out_groups, int bits, Type type, int devices)
{
    return quantize_with_feedback(summed(input, parameters, in_groups, bits, type, devices), error, beta, out_groups, bits, type);
}

}  // namespace ds_rocm_compat::quantizer
