// Included just before spatial_inference's pt_binding.cpp defines its module. Upstream aborts the
// process on any dtype but fp16, any layout but channels-last, and channels that are no multiple of 8.
#pragma once

#include "../call.h"

namespace ds_rocm_compat::spatial {

inline Tensor add(const Tensor& input, const Tensor& bias, const Tensor& other, const Tensor& other_bias)
{
    const auto channels_last = [&](const Tensor& tensor) { return tensor.dim() == 4 ? tensor.permute({0, 2, 3, 1}) : tensor; };
    const Call call("nhwc_bias_add", channels_last(input));
    const Tensor values = call.input(), added = call.per_column(bias, "bias");
    const Tensor more = other.defined() ? call.like_input(channels_last(other), "other") : other;
    const Tensor more_added = other_bias.defined() ? call.per_column(other_bias, "other_bias") : other_bias;
    Tensor sum;
    if (input.scalar_type() == at::kHalf && call.vectorises(call.width())) {
        sum = at::empty_like(values);
        launch_opt_bias_add(pointer<__half>(sum), pointer<__half>(values), pointer<__half>(added), pointer<__half>(more),
                            pointer<__half>(more_added), 1, call.rows(), call.width(), stream());
    } else {
        sum = values.to(at::kFloat);
        for (const Tensor& term : {added, more, more_added})
            if (term.defined()) sum = sum.add(term.numel() == call.width() ? term.flatten() : term);
        sum = sum.to(input.scalar_type());
    }
    return input.dim() == 4 ? sum.permute({0, 3, 1, 2}) : sum;
}

inline Tensor add_bias(Tensor& input, Tensor& bias) { return add(input, bias, {}, {}); }
inline Tensor add_bias_and_other(Tensor& input, Tensor& bias, Tensor& other) { return add(input, bias, other, {}); }

}  // namespace ds_rocm_compat::spatial

#define seq_bias_add_add ds_rocm_compat::spatial::add_bias_and_other  // c183ba
#define seq_bias_add_bias_add ds_rocm_compat::spatial::add  // b1c986
#define seq_unroll_bias_add ds_rocm_compat::spatial::add_bias  // 4212aa
