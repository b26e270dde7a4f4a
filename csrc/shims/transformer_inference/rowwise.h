// transformer_inference's norms, biases, activations and residual sums. Each runs DeepSpeed's kernel
// where that is right, and otherwise our own or torch's.
#pragma once

#include "../norms.h"

namespace ds_rocm_compat::inference {

// DeepSpeed's ActivationFuncType.
// The last is ours: DeepSpeed's own GELU is the tanh approximation.
enum Activation { kIdentity = 0, kGelu = 1, kRelu = 2, kGatedGelu = 3, kGatedSilu = 4, kExactGelu = 5 };

inline Tensor wide(const Tensor& tensor) { return tensor.to(at::kFloat); }

inline Tensor normalise(const Call& call, NormTensors t, float epsilon)
{
    t.output = at::empty(t.input.sizes(), call.options());
    run_norm(call, t, epsilon, [](const auto& n) {
        if (n.sum_output)
            launch_fused_residual_ln_store_pre_ln_res(n.output, n.sum_output, n.input, n.residual, n.bias, n.gamma, n.beta, n.epsilon,
                                                      n.rows, n.width, stream());
        else if (n.residual)
            launch_fused_residual_ln(n.output, n.input, n.residual, n.bias, n.gamma, n.beta, n.epsilon, n.rows, n.width, stream());
        else launch_fused_ln(n.output, n.input, n.gamma, n.beta, n.epsilon, n.rows, n.width, stream());
    });
    return t.output;
}

inline Tensor layer_norm(Tensor& input, Tensor& gamma, Tensor& beta, float epsilon)
{
    const Call call("layer_norm", input);
    return normalise(call, {.input = call.input(), .gamma = call.per_column(gamma, "gamma"), .beta = call.per_column(beta, "beta")},
                     epsilon);
}

inline NormTensors residual_norm_tensors(const Call& call, Tensor& bias, Tensor& residual, Tensor& gamma, Tensor& beta)
{
    return {.input = call.input(),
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
    NormTensors tensors = residual_norm_tensors(call, bias, residual, gamma, beta);
    tensors.sum_output = at::empty(input.sizes(), call.options());
    return {normalise(call, tensors, epsilon), tensors.sum_output};
}

inline Tensor rms_norm(Tensor& input, Tensor& gamma, float epsilon)
{
    const Call call("rms_norm", input);
    return normalise(call, {.input = call.input(), .gamma = call.per_column(gamma, "gamma")}, epsilon);
}

inline std::vector<Tensor> pre_rms_norm(Tensor& input, Tensor& residual, Tensor& gamma, float epsilon)
{
    const Call call("pre_rms_norm", input);
    const NormTensors tensors{.sum_output = at::empty(input.sizes(), call.options()),
                              .input = call.input(),
                              .residual = call.like_input(residual, "residual"),
                              .gamma = call.per_column(gamma, "gamma")};
    return {normalise(call, tensors, epsilon), tensors.sum_output};
}

// In place on a contiguous input, as upstream. `bias` may be undefined.
inline Tensor bias_activation(const char* function, ScalarType dtype, const Tensor& input, const Tensor& bias, Activation activation)
{
    const Call call(function, input, dtype);
    const Tensor values = call.input(), added = bias.defined() ? call.per_column(bias, "bias") : bias;
    if (call.vectorises(call.width())) {
        call.dispatch([&](auto type) {
            using T = decltype(type);
            const auto launch = activation == kGelu ? launch_bias_gelu<T> : activation == kRelu ? launch_bias_relu<T> : launch_bias_add<T>;
            launch(pointer<T>(values), pointer<T>(added), call.width(), call.rows(), stream());
        });
    } else {
        const Tensor sum = added.defined() ? wide(values).add(added) : wide(values);
        values.copy_(activation == kGelu ? at::gelu(sum, "tanh") : activation == kRelu ? sum.relu() : sum);
    }
    return input.is_contiguous() ? write_back(input, values) : values;
}

inline Tensor bias_add(ScalarType dtype, Tensor& input, Tensor& bias) { return bias_activation("bias_add", dtype, input, bias, kIdentity); }
inline Tensor bias_gelu(ScalarType dtype, Tensor& input, Tensor& bias) { return bias_activation("bias_gelu", dtype, input, bias, kGelu); }
inline Tensor bias_relu(ScalarType dtype, Tensor& input, Tensor& bias) { return bias_activation("bias_relu", dtype, input, bias, kRelu); }

inline Tensor bias_residual(ScalarType dtype, Tensor& input, Tensor& residual, Tensor& bias)
{
    const Call call("bias_residual", input, dtype);
    const Tensor sum = wide(call.input()).add(call.like_input(residual, "residual"));
    // DeepSpeed's callers pass a one-element placeholder for no bias.
    return (bias.numel() <= 1 && call.width() > 1 ? sum : sum.add(call.per_column(bias, "bias"))).to(dtype);
}

// The first half of each row, times the activation of the second. An empty `bias` is none.
inline Tensor gated_activation(const Tensor& input, const Tensor& bias, int activation)
{
    const Call call("gated_activation", input);
    call.require(activation == kGatedGelu || activation == kGatedSilu, "the activation must be GATED_GELU (3) or GATED_SILU (4)");
    call.require(call.width() % 2 == 0, "the width must be even, not ", call.width());
    const Tensor values = call.input(), added = bias.defined() && bias.numel() ? call.per_column(bias, "bias") : Tensor();
    const int64_t half = call.width() / 2;
    if (!call.vectorises(half)) {
        const Tensor sum = added.defined() ? wide(values).add(added) : wide(values), gate = sum.narrow(-1, half, half);
        return sum.narrow(-1, 0, half).mul(activation == kGatedGelu ? at::gelu(gate) : at::silu(gate)).to(input.scalar_type());
    }
    const Tensor output = at::empty(values.narrow(-1, 0, half).sizes(), call.options());
    call.dispatch([&](auto type) {
        using T = decltype(type);
        launch_gated_activation<T>(pointer<T>(output), pointer<T>(values), pointer<T>(added), call.rows(), half, call.width(),
                                   activation == kGatedGelu, stream());
    });
    return output;
}

inline Tensor residual_add_bias(ScalarType dtype, Tensor& hidden_state, Tensor& residual, Tensor& attention_output, Tensor& attention_bias,
                                Tensor& final_bias, int mp_size, bool mlp_after_attention, bool add_bias, bool pre_layer_norm)
{
    const Call call("residual_add_bias", residual, dtype);
    call.require(mp_size > 0, "mp_size must be positive");
    const Tensor sum = call.input(), hidden = call.like_input(hidden_state, "hidden_state");
    const Tensor attention = call.like_input(attention_output, "attention_output"), bias = call.per_column(final_bias, "final_bias");
    const Tensor extra_bias = mlp_after_attention || add_bias ? call.per_column(attention_bias, "attention_bias") : Tensor();
    if (call.vectorises(call.width())) {
        call.dispatch([&](auto type) {
            using T = decltype(type);
            if (mlp_after_attention)
                launch_bias_residual(pointer<T>(sum), pointer<T>(hidden), pointer<T>(attention), pointer<T>(bias), pointer<T>(extra_bias),
                                     call.rows(), call.width(), mp_size, pre_layer_norm, stream());
            else
                launch_gptj_residual_add(pointer<T>(sum), pointer<T>(hidden), pointer<T>(attention), pointer<T>(bias),
                                         pointer<T>(extra_bias), call.width(), call.rows(), mp_size, stream());
        });
    } else if (mlp_after_attention && !pre_layer_norm) {
        sum.copy_(wide(sum).add(bias).add(hidden));
    } else {
        // What every rank holds in full is divided among them, since the results are summed.
        const Tensor shared = extra_bias.defined() ? wide(sum).add(bias).add(extra_bias) : wide(sum).add(bias);
        sum.copy_((mlp_after_attention ? shared.add(attention).div(mp_size) : shared.div(mp_size).add(attention)).add(hidden));
    }
    return write_back(residual, sum);
}

// a = gamma * a + b
inline Tensor vector_add(Tensor& a, Tensor& b, float gamma)
{
    const Call call("_vector_add", a);
    const Tensor sum = call.input(), added = call.vector(b, "b", a.numel()).view(a.sizes());
    if (!call.vectorises(a.numel())) return a.copy_(wide(sum).mul(gamma).add(added));
    call.dispatch([&](auto type) {
        using T = decltype(type);
        launch_vector_add<T>(pointer<T>(sum), pointer<T>(sum), pointer<T>(added), gamma, a.numel(), stream());
    });
    return write_back(a, sum);
}

// output = residual * coefficients[:width] + output * coefficients[width:]
inline Tensor moe_res_matmul(Tensor& residual, Tensor& coefficients, Tensor& output)
{
    const Call call("moe_res_matmul", residual);
    const int64_t width = call.width();
    const Tensor values = call.input(), factors = call.vector(coefficients, "coef", 2 * width), mixed = call.like_input(output, "output");
    if (!call.vectorises(width))
        return output.copy_(wide(values).mul(factors.narrow(0, 0, width)).add(wide(mixed).mul(factors.narrow(0, width, width))));
    call.dispatch([&](auto type) {
        using T = decltype(type);
        launch_moe_res_matmul(pointer<T>(values), pointer<T>(factors), pointer<T>(mixed), call.rows(), width, stream());
    });
    return write_back(output, mixed);
}

}  // namespace ds_rocm_compat::inference
