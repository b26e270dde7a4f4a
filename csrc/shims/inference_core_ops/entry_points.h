// Included just before core_ops.cpp defines its module. Each function checks its arguments, and runs our kernel or torch's.
#pragma once

#include "../activations.h"
#include "../products.h"

namespace ds_rocm_compat::core_ops {

using Optional = std::optional<Tensor>;

inline void normalise(const char* function, Tensor& output, const Tensor* sum_output, Tensor& input, const Tensor* residual, Tensor& gamma,
                      const Tensor* beta, float epsilon)
{
    const Call call(function, input);
    const Tensor& result = call.like_input(output, "output");
    const NormTensors t{.sum_output = sum_output ? call.like_input(*sum_output, "the residual output") : kAbsent,
                        .input = call.input(),
                        .residual = residual ? call.like_input(*residual, "residual") : kAbsent,
                        .gamma = call.per_column(gamma, "gamma"),
                        .beta = beta ? call.per_column(*beta, "beta") : kAbsent};
    run_norm(result, t, epsilon);
    write_back(output, result);
    if (sum_output) write_back(*sum_output, t.sum_output);
}

inline void layer_norm(Tensor& output, Tensor& input, Tensor& gamma, Tensor& beta, float epsilon)
{
    normalise("layer_norm", output, {}, input, {}, gamma, &beta, epsilon);
}

inline void post_layer_norm(Tensor& output, Tensor& input, Tensor& residual, Tensor& gamma, Tensor& beta, float epsilon)
{
    normalise("post_layer_norm", output, {}, input, &residual, gamma, &beta, epsilon);
}

inline void pre_layer_norm(Tensor& sum_output, Tensor& output, Tensor& input, Tensor& residual, Tensor& gamma, Tensor& beta, float epsilon)
{
    normalise("pre_layer_norm", output, &sum_output, input, &residual, gamma, &beta, epsilon);
}

inline void rms_norm(Tensor& output, Tensor& input, Tensor& gamma, float epsilon)
{
    normalise("rms_norm", output, {}, input, {}, gamma, {}, epsilon);
}

inline void rms_pre_norm(Tensor& output, Tensor& sum_output, Tensor& input, Tensor& residual, Tensor& gamma, float epsilon)
{
    normalise("rms_pre_norm", output, &sum_output, input, &residual, gamma, {}, epsilon);
}

inline void bias_activation(Tensor& input, Optional& bias, int type)
{
    const Call call("bias_activation", input);
    const Tensor& values = call.input();
    activate_in_place(values, bias ? call.per_column(*bias, "bias") : kAbsent, v2::activation_of(call, type, false));
    write_back(input, values);
}

// Gates and values alternate along each row.
inline void gated_activation(Tensor& output, Tensor& input, Optional& bias, int type)
{
    const Call call("gated_activation", input);
    call.require(call.width() % 2 == 0, "the width must be even, not ", call.width());
    const Tensor& result = call.shaped(output, "output", with_width(input, call.width() / 2));
    run_gate(result, call.input(), bias ? call.per_column(*bias, "bias") : kAbsent, v2::activation_of(call, type, true), true);
    write_back(output, result);
}

// output = input @ weights.mT. Upstream runs it on the null stream, drops BLAS errors, and mixes up
// two dimensions of the batched form; ours has none of that.
inline void multiply(const char* function, Tensor& output, const Tensor& input, const Tensor& weights)
{
    const Call call(function, input);
    call.require(weights.dim() >= 2 && weights.size(-1) == call.width(), "weights of shape ", weights.sizes(), " do not fit rows of ",
                 call.width());
    const Tensor& result = call.shaped(output, "output", with_width(input, weights.size(-2)));
    call.check(weights, "weights");
    if (weights.dim() == 2) {
        ds_rocm_compat::multiply(result, call.input(), weights, true);
    } else {
        call.require(input.dim() == 4 && weights.dim() == 4 && input.sizes().slice(0, 2) == weights.sizes().slice(0, 2),
                     "weights of shape ", weights.sizes(), " do not fit an input of shape ", input.sizes());
        multiply_matrices(result, {call.input()}, {call.aligned(weights), true},
                          {input.size(2), input.size(3), weights.size(2), input.size(0) * input.size(1)});
    }
    write_back(output, result);
}

inline void blas_linear(Tensor& output, Tensor& input, Tensor& weights) { multiply("blas_linear", output, input, weights); }
inline void blas_4d_matmul(Tensor& output, Tensor& input, Tensor& weights) { multiply("blas_4d_matmul", output, input, weights); }
inline void create_handle() {}  // torch has its own

}  // namespace ds_rocm_compat::core_ops

#define bias_activation ds_rocm_compat::core_ops::bias_activation  // a18c7e 996644
#define blas_4d_matmul ds_rocm_compat::core_ops::blas_4d_matmul  // b1e9e3
#define blas_linear ds_rocm_compat::core_ops::blas_linear  // 2f6ba8
#define create_handle ds_rocm_compat::core_ops::create_handle  // e3b0c4
#define ds_gated_activation ds_rocm_compat::core_ops::gated_activation  // 1d272e
#define ds_layer_norm ds_rocm_compat::core_ops::layer_norm  // 2d07d9
#define ds_post_layer_norm ds_rocm_compat::core_ops::post_layer_norm  // 277a1c
#define ds_pre_layer_norm ds_rocm_compat::core_ops::pre_layer_norm  // 9aa277
#define rms_norm ds_rocm_compat::core_ops::rms_norm  // f7c6a9
#define rms_pre_norm ds_rocm_compat::core_ops::rms_pre_norm  // 45a699
