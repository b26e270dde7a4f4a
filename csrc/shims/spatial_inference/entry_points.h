// Included just before spatial_inference's pt_binding.cpp defines its module. Upstream aborts the
// process on any dtype but fp16, any layout but channels-last, and channels that are no multiple of 8.
#pragma once

#include "../rows.h"

namespace ds_rocm_compat::spatial {

inline Tensor channels_last(const Tensor& t)
{
    if (t.dim() != 4) return t;
    return view_of(t, {t.size(0), t.size(2), t.size(3), t.size(1)}, {t.stride(0), t.stride(2), t.stride(3), t.stride(1)});
}

inline Tensor add(const Tensor& input, const Tensor& bias, const Tensor& other, const Tensor& other_bias)
{
    const Tensor pixels = channels_last(input);
    const Call call("nhwc_bias_add", pixels);
    const Tensor &values = call.input(), &added = call.per_column(bias, "bias"), sum = call.empty(values.sizes());
    const Tensor more = other.defined() ? call.like_input(channels_last(other), "other") : other;
    const Tensor& more_added = other_bias.defined() ? call.per_column(other_bias, "other_bias") : other_bias;
    launch(kernels::Mix{rows_of(sum), data(sum), {{data(values)}, {data(more)}}, {data(added), data(more_added)}}, stream());
    return input.dim() == 4 ? view_of(sum, input.sizes(), {sum.stride(0), 1, sum.stride(1), sum.stride(2)}) : sum;
}

inline Tensor add_bias(Tensor& input, Tensor& bias) { return add(input, bias, {}, {}); }
inline Tensor add_bias_and_other(Tensor& input, Tensor& bias, Tensor& other) { return add(input, bias, other, {}); }

}  // namespace ds_rocm_compat::spatial

#define seq_bias_add_add ds_rocm_compat::spatial::add_bias_and_other  // c183ba
#define seq_bias_add_bias_add ds_rocm_compat::spatial::add  // b1c986
#define seq_unroll_bias_add ds_rocm_compat::spatial::add_bias  // 4212aa
