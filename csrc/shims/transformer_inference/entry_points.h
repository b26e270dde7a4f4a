// Included just before pt_binding.cpp defines its module. The module keeps this release's list of
// names, and each name that we know leads to our function.
#pragma once

#include "attention.h"
#include "padding.h"

namespace ds_rocm_compat::inference {

// A prebuilt op outlives this package's install, but some of its fixes are in Python.
inline void begin_module(pybind11::module_& module)
{
    const pybind11::dict loaded = pybind11::module_::import("sys").attr("modules");
    if (!loaded.contains("ds_rocm_compat.hook") || !loaded["ds_rocm_compat.hook"].attr("is_active")().cast<bool>())
        throw std::runtime_error(
            "This transformer_inference was built by ds-rocm-compat, and gives wrong results without it. "
            "Install ds-rocm-compat here and unset DS_ROCM_COMPAT, or install DeepSpeed again without prebuilt ops.");
    module.def("__attend__", &attend_in_layer);
}

}  // namespace ds_rocm_compat::inference

#define DS_ROCM_COMPAT_PLAIN(name) ds_rocm_compat::inference::name
#define DS_ROCM_COMPAT_TYPED(name) ds_rocm_compat::Typed<&ds_rocm_compat::inference::name>::call

using UpstreamSoftmaxContext = decltype(ds_softmax_context<float>);
#define ds_softmax_context ds_rocm_compat::inference::SoftmaxContext<UpstreamSoftmaxContext>::call  // 7a5a09 3b5f0c

#define _vector_add DS_ROCM_COMPAT_PLAIN(vector_add)  // 4dbb1a
#define apply_rotary_pos_emb DS_ROCM_COMPAT_PLAIN(apply_rotary_pos_emb)  // 9812dd
#define ds_gated_activation DS_ROCM_COMPAT_PLAIN(gated_activation)  // 59bb86
#define ds_layer_norm DS_ROCM_COMPAT_PLAIN(layer_norm)  // 944a32
#define ds_layer_norm_residual DS_ROCM_COMPAT_PLAIN(layer_norm_residual)  // 8a557f
#define ds_layer_norm_residual_store_pre_ln_res DS_ROCM_COMPAT_PLAIN(layer_norm_residual_and_sum)  // 8a557f
#define ds_pre_rms_norm DS_ROCM_COMPAT_PLAIN(pre_rms_norm)  // 09d236
#define ds_release_workspace DS_ROCM_COMPAT_PLAIN(release_workspace)  // e3b0c4
#define ds_retake_workspace DS_ROCM_COMPAT_PLAIN(retake_workspace)  // e3b0c4
#define ds_rms_norm DS_ROCM_COMPAT_PLAIN(rms_norm)  // 77c8d2
#define moe_res_matmul DS_ROCM_COMPAT_PLAIN(moe_res_matmul)  // 8a1dda
#define reset_cache DS_ROCM_COMPAT_PLAIN(reset_cache)  // e3b0c4

#define add_padding DS_ROCM_COMPAT_TYPED(add_padding)  // 26fdd8
#define allocate_workspace DS_ROCM_COMPAT_TYPED(allocate_workspace)  // 455f76
#define ds_bias_add DS_ROCM_COMPAT_TYPED(bias_add)  // 4212aa
#define ds_bias_gelu DS_ROCM_COMPAT_TYPED(bias_gelu)  // 4212aa
#define ds_bias_relu DS_ROCM_COMPAT_TYPED(bias_relu)  // 4212aa
#define ds_bias_residual DS_ROCM_COMPAT_TYPED(bias_residual)  // 1624e2
#define ds_dequantize DS_ROCM_COMPAT_TYPED(dequantize)  // b89976
#define ds_linear_layer DS_ROCM_COMPAT_TYPED(linear_layer)  // 2ab2d8
#define ds_mlp_gemm DS_ROCM_COMPAT_TYPED(mlp_gemm)  // 63a0e4
#define ds_qkv_gemm DS_ROCM_COMPAT_TYPED(qkv_gemm)  // 37b8e2
#define ds_rms_mlp_gemm DS_ROCM_COMPAT_TYPED(rms_mlp_gemm)  // d6a33a
#define ds_rms_qkv DS_ROCM_COMPAT_TYPED(rms_qkv_gemm)  // 7f7873
#define ds_softmax DS_ROCM_COMPAT_TYPED(softmax)  // 0cb0d9
#define ds_softmax_context1 DS_ROCM_COMPAT_TYPED(softmax_context_int8)  // 56fc65
#define ds_vector_matmul DS_ROCM_COMPAT_TYPED(vector_matmul)  // 21a642
#define einsum_sec_sm_ecm DS_ROCM_COMPAT_TYPED(einsum_sec_sm_ecm)  // 0d21a1
#define fused_gemm_gelu DS_ROCM_COMPAT_TYPED(fused_gemm_gelu)  // bd037b
#define padd_add_transform DS_ROCM_COMPAT_TYPED(pad_transform)  // ffe2bc
#define repeat_kv_cache DS_ROCM_COMPAT_TYPED(repeat_kv_cache)  // ccadce
#define residual_add_bias DS_ROCM_COMPAT_TYPED(residual_add_bias)  // 7145da
