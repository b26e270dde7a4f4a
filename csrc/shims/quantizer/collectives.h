// The quantized halves of ZeRO++'s gradient exchange.
#pragma once

#include "integer.h"

// Only some releases define these. In the others nothing calls them.
std::vector<at::Tensor> ds_loco_swizzle_quant(at::Tensor&, at::Tensor&, float, int, int, quantize::Type, int, int, int);
std::vector<at::Tensor> loco_quantized_reduction(at::Tensor&, at::Tensor&, at::Tensor&, float, int, int, int, quantize::Type, int);

namespace ds_rocm_compat::quantizer {

constexpr int kLargestSwizzledGroup = 40960;  // of upstream's kernels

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
    if (fits_kernel(call, input.numel() / groups, kLargestSwizzledGroup))
        return ::ds_swizzle_quant(values, groups, bits, type, stages, nodes, devices);
    return encode(call, e, {input.numel() * bits / 8}, groups, bits, type);
}

inline kernels::Encoding summed(const Call& call, const Given& given, int groups, int devices)
{
    call.require(devices > 0 && groups % devices == 0 && call.width() % devices == 0, "the input does not divide among ", devices,
                 " devices");
    return {.summed = given.layout, .terms = devices};
}

// Upstream's kernels load `bits` bytes at a time, 12 times per thread at most, and misplace asymmetric parameters.
inline bool fits_reduction(int64_t bytes, int in_groups, int out_groups, int bits, Type type, int devices)
{
    const bool divides = out_groups > 0 && bytes % (int64_t(in_groups) * bits) == 0 && bytes % (int64_t(devices) * out_groups * bits) == 0;
    return divides && type == Type::Symmetric && bytes < INT32_MAX / 2 && bytes / devices / out_groups <= 12 * 1024 * bits;
}

inline std::vector<Tensor> quantized_reduction(Tensor& input, Tensor& parameters, int in_groups, int out_groups, int bits, Type type,
                                               int devices)
{
    const Call call("quantized_reduction", input, at::kHalf);
    Given given(call, input, parameters, in_groups, bits, type);
    const kernels::Encoding e = summed(call, given, in_groups, devices);
    if (fits_reduction(input.numel(), in_groups, out_groups, bits, type, devices))
        return ::quantized_reduction(given.codes, given.parameters, in_groups, out_groups, bits, type, devices);
    return encode(call, e, with_width(input, call.width() / devices), out_groups, bits, type);
}

// LoCo adds the error that earlier steps left, and updates it in place as a running mean.
inline Tensor checked_error(const Call& call, const Tensor& error, int64_t elements)
{
    return Call("loco quantization", call.check(error, "error_feedback", error.scalar_type())).vector(error, "error_feedback", elements);
}

inline std::vector<Tensor> loco_swizzle_quant(Tensor& input, Tensor& error, float beta, int groups, int bits, Type type, int stages,
                                              int nodes, int devices)
{
    const Call call("loco_swizzle_quant", input);
    Tensor values = call.input(), errors = checked_error(call, error, input.numel());
    kernels::Encoding e = swizzled(call, values, groups, bits, stages, nodes, devices);
    e.error = array(errors), e.beta = beta;
    std::vector<Tensor> result = errors.scalar_type() == at::kHalf && fits_kernel(call, input.numel() / groups, kLargestSwizzledGroup)
                                     ? ::ds_loco_swizzle_quant(values, errors, beta, groups, bits, type, stages, nodes, devices)
                                     : encode(call, e, {input.numel() * bits / 8}, groups, bits, type);
    write_back(error, errors);
    return result;
}

inline std::vector<Tensor> loco_quantized_reduction(Tensor& input, Tensor& parameters, Tensor& error, float beta, int in_groups,
                                                    int out_groups, int bits, Type type, int devices)
{
    const Call call("loco_quantized_reduction", input, at::kHalf);
    Given given(call, input, parameters, in_groups, bits, type);
    kernels::Encoding e = summed(call, given, in_groups, devices);
    Tensor errors = checked_error(call, error, input.numel() / devices * 8 / bits);
    e.error = array(errors), e.beta = beta;
    std::vector<Tensor> result =
        errors.scalar_type() == at::kHalf && fits_reduction(input.numel(), in_groups, out_groups, bits, type, devices)
            ? ::loco_quantized_reduction(given.codes, given.parameters, errors, beta, in_groups, out_groups, bits, type, devices)
            : encode(call, e, with_width(input, call.width() / devices), out_groups, bits, type);
    write_back(error, errors);
    return result;
}

}  // namespace ds_rocm_compat::quantizer
