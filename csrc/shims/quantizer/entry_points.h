// Included just before the quantizer's pt_binding.cpp defines its module.
#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "collectives.h"

namespace ds_rocm_compat::quantizer {

// So that torch.manual_seed repeats it.
inline uint64_t next_seed()
{
    at::Generator generator = at::detail::getDefaultCPUGenerator();
    const std::lock_guard lock(generator.mutex());
    return generator.get<at::CPUGeneratorImpl>()->random64();
}

// Rounds in place to the values that `bits` can hold. Upstream's kernels skip large groups in
// silence, and the symmetric fp32 one rounds its results to whole numbers.
template <bool symmetric, bool stochastic> Tensor fake_quantize(ScalarType dtype, Tensor& input, int groups, int bits)
{
    const Call call("ds_quantize", input, dtype);
    call.require(bits > 0 && bits <= 24, "it serves 1 to 24 bits, not ", bits);
    call.require(groups > 0 && input.numel() > 0 && input.numel() % groups == 0, input.numel(), " elements do not divide into ", groups,
                 " groups");
    const Tensor values = call.input();
    launch(kernels::Rounding{array(values), groups, input.numel() / groups, bits, symmetric, stochastic, stochastic ? next_seed() : 0},
           stream());
    return write_back(input, values);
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
