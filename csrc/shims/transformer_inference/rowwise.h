// transformer_inference's norms, biases, activations and residual sums.
#pragma once

#include "../rows.h"

namespace ds_rocm_compat::inference {

using kernels::Activation;

// DeepSpeed's ActivationFuncType.
// The last is ours: DeepSpeed's own GELU is the tanh approximation.
enum ActivationType { kGelu = 1, kRelu = 2, kGatedGelu = 3, kGatedSilu = 4, kExactGelu = 5 };

inline bool is_gated(int type) { return type == kGatedGelu || type == kGatedSilu; }

inline Activation activation_of(const Call& call, int type)
{
    call.require(type >= kGelu && type <= kExactGelu, "unknown activation ", type);
    return type == kGelu        ? Activation::GeluTanh
           : type == kRelu      ? Activation::Relu
           : type == kGatedSilu ? Activation::Silu
                                : Activation::Gelu;
}

inline Tensor normalise(const Call& call, const NormTensors& t, float epsilon)
{
    Tensor output = call.empty(t.input.sizes());
    run_norm(output, t, epsilon);
    return output;
}

inline Tensor layer_norm(Tensor& input, Tensor& gamma, Tensor& beta, float epsilon)
{
    const Call call("layer_norm", input);
    return normalise(call, {.input = call.input(), .gamma = call.per_column(gamma, "gamma"), .beta = call.per_column(beta, "beta")},
                     epsilon);
}

inline NormTensors residual_norm_tensors(const Call& call, Tensor& bias, Tensor& residual, Tensor& gamma, Tensor& beta,
                                         const Tensor& sum = kAbsent)
{
    return {.sum_output = sum,
            .input = call.input(),
            .residual = call.like_input(residual, "residual"),
            .bias = call.per_column(bias, "bias"),
            .gamma = call.per_column(gamma, "gamma"),
            .beta = call.per_column(beta, "beta")};
}

inline Tensor layer_norm_residual(Tensor& input, Tensor& bias, Tensor& residual, Tensor& gamma, Tensor& beta, float epsilon)
{
    const Call call("_layer_norm_residual", input);
    return normalise(call, residual_norm_tensors(call, bias, residual, gamma, beta), epsilon);
}

inline std::vector<Tensor> layer_norm_residual_and_sum(Tensor& input, Tensor& bias, Tensor& residual, Tensor& gamma, Tensor& beta,
                                                       float epsilon)
{
    const Call call("layer_norm_residual_store_pre_ln_res", input);
    const Tensor sum = call.empty(input.sizes());
    return {normalise(call, residual_norm_tensors(call, bias, residual, gamma, beta, sum), epsilon), sum};
}

inline Tensor rms_norm(Tensor& input, Tensor& gamma, float epsilon)
{
    const Call call("rms_norm", input);
    return normalise(call, {.input = call.input(), .gamma = call.per_column(gamma, "gamma")}, epsilon);
}

inline std::vector<Tensor> pre_rms_norm(Tensor& input, Tensor& residual, Tensor& gamma, float epsilon)
{
    const Call call("pre_rms_norm", input);
    const Tensor sum = call.empty(input.sizes());
    const NormTensors tensors{.sum_output = sum,
                              .input = call.input(),
                              .residual = call.like_input(residual, "residual"),
                              .gamma = call.per_column(gamma, "gamma")};
    return {normalise(call, tensors, epsilon), sum};
}

// In place on a contiguous input, as upstream.
inline Tensor bias_activation(const char* function, ScalarType dtype, const Tensor& input, const Tensor& bias, Activation activation)
{
    const Call call(function, input, dtype);
    const Tensor& values = call.input();
    activate_in_place(values, call.per_column(bias, "bias"), activation);
    return input.is_contiguous() ? write_back(input, values) : values;
}

inline Tensor bias_add(ScalarType dtype, Tensor& input, Tensor& bias)
{
    return bias_activation("bias_add", dtype, input, bias, Activation::None);
}
inline Tensor bias_gelu(ScalarType dtype, Tensor& input, Tensor& bias)
{
    return bias_activation("bias_gelu", dtype, input, bias, Activation::GeluTanh);
}
inline Tensor bias_relu(ScalarType dtype, Tensor& input, Tensor& bias)
{
    return bias_activation("bias_relu", dtype, input, bias, Activation::Relu);
}

inline Tensor bias_residual(ScalarType dtype, Tensor& input, Tensor& residual, Tensor& bias)
{
    const Call call("bias_residual", input, dtype);
    const Tensor &values = call.input(), &more = call.like_input(residual, "residual"), sum = call.empty(input.sizes());
    // DeepSpeed's callers pass a one-element placeholder for no bias.
    const Tensor& added = bias.numel() <= 1 && call.width() > 1 ? kAbsent : call.per_column(bias, "bias");
    launch(kernels::Mix{rows_of(sum), data(sum), {{data(values)}, {data(more)}}, {data(added)}}, stream());
    return sum;
}

// The first half of each row, times the activation of the second. An empty `bias` is none.
inline Tensor gated_activation(const Tensor& input, const Tensor& bias, int type)
{
    const Call call("gated_activation", input);
    call.require(is_gated(type), "the activation must be GATED_GELU (3) or GATED_SILU (4)");
    call.require(call.width() % 2 == 0, "the width must be even, not ", call.width());
    const Tensor output = call.empty(with_width(input, call.width() / 2));
    run_gate(output, call.input(), bias.defined() && bias.numel() ? call.per_column(bias, "bias") : kAbsent, activation_of(call, type),
             false);
    return output;
}

inline Tensor residual_add_bias(ScalarType dtype, Tensor& hidden_state, Tensor& residual, Tensor& attention_output, Tensor& attention_bias,
                                Tensor& final_bias, int mp_size, bool mlp_after_attention, bool add_bias, bool pre_layer_norm)
{
    const Call call("residual_add_bias", residual, dtype);
    call.require(mp_size > 0, "mp_size must be positive");
    const Tensor &sum = call.input(), &hidden = call.like_input(hidden_state, "hidden_state");
    const Tensor &attention = call.like_input(attention_output, "attention_output"), &bias = call.per_column(final_bias, "final_bias");
    const Tensor& extra_bias = mlp_after_attention || add_bias ? call.per_column(attention_bias, "attention_bias") : kAbsent;
    kernels::Mix mix{rows_of(sum), data(sum), {{data(sum)}, {data(hidden)}}, {data(bias)}};
    if (pre_layer_norm || !mlp_after_attention) {
        // What every rank holds in full is divided among them, since the results are summed.
        const float share = mix.bias_factor = mix.terms[0].factor = 1.0f / mp_size;
        mix.terms[2] = {data(attention), mlp_after_attention ? share : 1}, mix.biases[1] = data(extra_bias);
    }
    launch(mix, stream());
    return write_back(residual, sum);
}

// a = gamma * a + b
inline Tensor vector_add(Tensor& a, Tensor& b, float gamma)
{
    const Call call("_vector_add", a);
    const Tensor &sum = call.input(), &added = call.vector(b, "b", a.numel());
    launch(kernels::Mix{rows_of(sum), data(sum), {{data(sum), gamma}, {data(added)}}}, stream());
    return write_back(a, sum);
}

// output = residual * coefficients[:width] + output * coefficients[width:]
inline Tensor moe_res_matmul(Tensor& residual, Tensor& coefficients, Tensor& output)
{
    const Call call("moe_res_matmul", residual);
    const Tensor &values = call.input(), &factors = call.vector(coefficients, "coef", 2 * call.width()),
                 &mixed = call.like_input(output, "output");
    const void* second = pointer<char>(factors) + factors.nbytes() / 2;
    launch(kernels::Mix{rows_of(mixed), data(mixed), {{data(values), 1, data(factors)}, {data(mixed), 1, second}}}, stream());
    return write_back(output, mixed);
}

}  // namespace ds_rocm_compat::inference
