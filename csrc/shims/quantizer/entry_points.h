// Included just before the quantizer's pt_binding.cpp defines its module.
#pragma once

#include "collectives.h"

namespace ds_rocm_compat::quantizer {

// Rounds in place to the values that `bits` can hold. Upstream's kernels skip large groups in
// silence, and the symmetric fp32 one rounds its results to whole numbers.
template <bool symmetric, bool stochastic> Tensor fake_quantize(ScalarType dtype, Tensor& input, int groups, int bits)
{
    const Call call("ds_quantize", input, dtype);
    call.require(bits > 0 && bits <= 24, "it serves 1 to 24 bits, not ", bits);
    call.require(groups > 0 && input.numel() > 0 && input.numel() % groups == 0, input.numel(), " elements do not divide into ", groups,
                 " groups");
    const Tensor values = call.input().view({groups, -1}).to(at::kFloat);
    const Tensor highest = (symmetric ? values.abs() : values).amax(1, true), lowest = symmetric ? highest.neg() : values.amin(1, true);
    const Tensor step = highest.sub(lowest).add(1e-5).div(1 << bits), zero = symmetric ? lowest.mul(0) : lowest;
    const Tensor exact = values.sub(zero).div(step);
    const int first = symmetric ? -(1 << (bits - 1)) : 0;
    const int last = first + (1 << bits) - (symmetric || stochastic);  // upstream's asymmetric rounding keeps one code more
    const Tensor codes = (stochastic ? exact.add(at::rand_like(exact)).floor() : exact.round()).clamp(first, last);
    return input.copy_(codes.mul(step).add(zero).view(input.sizes()));
}

}  // namespace ds_rocm_compat::quantizer

#define DS_ROCM_COMPAT_FAKE(symmetric, stochastic) ds_rocm_compat::Typed<&ds_rocm_compat::quantizer::fake_quantize<symmetric, stochastic>>::call
#define ds_quantize DS_ROCM_COMPAT_FAKE(true, false)  // 5201ea
#define ds_quantize_asym DS_ROCM_COMPAT_FAKE(false, false)  // 5201ea
#define ds_sr_quantize DS_ROCM_COMPAT_FAKE(true, true)  // 5201ea
#define ds_sr_quantize_asym DS_ROCM_COMPAT_FAKE(false, true)  // 5201ea

#define dequantize ds_rocm_compat::Typed<&ds_rocm_compat::quantizer::dequantize>::call  // e25c12 3c2bac
#define dequantize_int4_to_half_experimental ds_rocm_compat::quantizer::dequantize_unsigned<4>  // 6202a3
#define dequantize_int8_to_half_experimental ds_rocm_compat::quantizer::dequantize_unsigned<8>  // 6202a3
#define ds_loco_swizzle_quant ds_rocm_compat::quantizer::loco_swizzle_quant  // d210fa
#define ds_swizzle_quant ds_rocm_compat::quantizer::swizzle_quant  // bc95c4
#define loco_quantized_reduction ds_rocm_compat::quantizer::loco_quantized_reduction  // 20eb30
#define quantize_kernel ds_rocm_compat::quantizer::quantize  // 94ff67
#define quantized_reduction ds_rocm_compat::quantizer::quantized_reduction  // c87fc6
