// transformer_inference's matrix products. Upstream carves their results out of one workspace whose
// size nothing checks; here each is a tensor of its own.
#pragma once

#include "../../kernels/quantize/quantize.h"
#include "../products.h"
#include "rowwise.h"

namespace ds_rocm_compat::inference {

// Each of `groups` equal runs of rows has one scale.
inline Tensor dequantize(ScalarType dtype, Tensor& weight, Tensor& scales, int groups)
{
    const Call call("dequantize", weight, dtype);
    call.require(weight.dim() == 2, "the weight must have 2 dimensions");
    call.require(groups > 0 && weight.size(0) % groups == 0, "the ", weight.size(0), " rows must divide into ", groups, " groups");
    call.require(scales.numel() >= groups, "there must be ", groups, " scales, not ", scales.numel());
    call.require(weight.numel() / groups <= INT32_MAX, "the groups are too large");
    const Tensor codes = call.aligned(call.check(weight, "weight", at::kChar)),
                 steps = call.aligned(call.check(scales, "q_scale", at::kFloat)), output = call.empty(weight.sizes());
    kernels::decode({pointer<int8_t>(codes), pointer<float>(steps), 8, true, weight.numel() / groups}, groups, array(output), stream());
    return output;
}

struct Weight {
    Tensor &values, &scales;
    bool is_int8, transposed;
};

inline Tensor project(const Call& call, const Tensor& input, const Weight& weight, const Tensor& bias = {},
                      Activation activation = Activation::None)
{
    call.require(weight.values.dim() == 2, "a weight must have 2 dimensions, not ", weight.values.dim());
    const Tensor matrix = weight.is_int8 ? dequantize(call.dtype(), weight.values, weight.scales, weight.scales.size(0))
                                         : call.check(weight.values, "weight");
    const bool transposed = weight.is_int8 || weight.transposed;
    call.require(matrix.size(transposed) == input.size(-1), "a weight of shape ", matrix.sizes(), " does not fit rows of ", input.size(-1));
    Tensor output = call.empty(with_width(input, matrix.size(!transposed)));
    multiply(output, call.check(input, "input"), matrix, transposed, bias.defined() ? call.vector(bias, "bias", output.size(-1)) : bias,
             activation);
    return output;
}

inline Tensor vector_matmul(ScalarType dtype, Tensor& input, Tensor& weight, bool /*async_op*/, Tensor& scales, bool is_int8,
                            bool transposed)
{
    const Call call("vector_matmul", input, dtype);
    return project(call, call.input(), {weight, scales, is_int8, transposed});
}

inline std::vector<Tensor> qkv_gemm(ScalarType dtype, Tensor& input, Tensor& weight, Tensor& scales, Tensor& bias, Tensor& gamma,
                                    Tensor& beta, float epsilon, bool add_bias, bool is_int8, bool transposed)
{
    const Call call("qkv_gemm", input, dtype);
    const Tensor normed = inference::layer_norm(input, gamma, beta, epsilon);
    return {project(call, normed, {weight, scales, is_int8, transposed}, add_bias ? bias : kAbsent), normed};
}

inline std::vector<Tensor> rms_qkv_gemm(ScalarType dtype, Tensor& input, Tensor& weight, Tensor& scales, Tensor& gamma, float epsilon,
                                        bool is_int8, bool transposed)
{
    const Call call("rms_qkv_gemm", input, dtype);
    const Tensor normed = inference::rms_norm(input, gamma, epsilon);
    return {project(call, normed, {weight, scales, is_int8, transposed}), normed};
}

inline Tensor feed_forward(const Call& call, const Tensor& input, const Weight& up, const Tensor& bias, int activation, const Weight& down)
{
    if (is_gated(activation)) return project(call, gated_activation(project(call, input, up), bias, activation), down);
    return project(call, project(call, input, up, bias, activation_of(call, activation)), down);
}

inline std::vector<Tensor> mlp_gemm(ScalarType dtype, Tensor& input, Tensor& residual, Tensor& input_bias, Tensor& up, Tensor& down,
                                    Tensor& bias, Tensor& gamma, Tensor& beta, float epsilon, bool /*pre_layer_norm*/,
                                    bool mlp_after_attention, Tensor& up_scales, Tensor& down_scales, bool is_int8, int activation,
                                    bool transposed)
{
    const Call call("mlp_gemm", residual, dtype);
    const Tensor normed = mlp_after_attention ? layer_norm_residual(input, input_bias, residual, gamma, beta, epsilon)
                                              : inference::layer_norm(residual, gamma, beta, epsilon);
    return {feed_forward(call, normed, {up, up_scales, is_int8, transposed}, bias, activation, {down, down_scales, is_int8, transposed}),
            normed};
}

// Adds `input` to `residual` in place.
inline std::vector<Tensor> rms_mlp_gemm(ScalarType dtype, Tensor& input, Tensor& residual, Tensor& up, Tensor& down, Tensor& gamma,
                                        float epsilon, Tensor& up_scales, Tensor& down_scales, bool is_int8, int activation,
                                        bool transposed)
{
    const Call call("rms_mlp_gemm", input, dtype);
    const Tensor& sum = call.like_input(residual, "residual");
    const Tensor normed =
        normalise(call, {.sum_output = sum, .input = call.input(), .residual = sum, .gamma = call.per_column(gamma, "gamma")}, epsilon);
    return {feed_forward(call, normed, {up, up_scales, is_int8, transposed}, {}, activation, {down, down_scales, is_int8, transposed}),
            write_back(residual, sum)};
}

inline Tensor fused_gemm_gelu(ScalarType dtype, Tensor& input, Tensor& up, Tensor& up_scales, Tensor& bias, Tensor& down,
                              Tensor& down_scales, bool is_int8, bool transposed)
{
    const Call call("fused_gemm_gelu", input, dtype);
    return feed_forward(call, call.input(), {up, up_scales, is_int8, transposed}, bias, kGelu, {down, down_scales, is_int8, transposed});
}

inline Tensor einsum_sec_sm_ecm(ScalarType dtype, Tensor& sec, Tensor& sm)
{
    const Call call("einsum_sec_sm_ecm", sec, dtype);
    call.require(sec.dim() == 3 && sm.dim() == 2 && sm.size(0) == sec.size(0), "shapes ", sec.sizes(), " and ", sm.sizes(),
                 " are not [s, e, c] and [s, m]");
    const Tensor output = call.empty({sec.size(1), sec.size(2), sm.size(1)});
    multiply_matrices(output, {call.input(), true}, {call.check(sm, "W")}, {sec.size(1) * sec.size(2), sm.size(0), sm.size(1)});
    return output;
}

}  // namespace ds_rocm_compat::inference
