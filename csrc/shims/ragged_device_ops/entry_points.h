// Included just before ragged_ops.cpp defines its module. The embedding and the gather run DeepSpeed's kernels.
#pragma once

#include "attention.h"
#include "routing.h"

namespace ds_rocm_compat::ragged {

template <typename Body> void with_upstream_type(const Call& call, Body body)
{
    if (call.dtype() == at::kFloat) body(float());
    else if (call.dtype() == at::kHalf) body(__half());
    else body(__hip_bfloat16());
}

inline void require_32_bit_offsets(const Call& call, const Tensor& tensor)
{
    call.require(tensor.dim() == 2 && tensor.numel() <= INT32_MAX, "expected a matrix of at most 2^31 elements, not the shape ",
                 tensor.sizes());
}

inline void ragged_embed(Tensor& output, Tensor& ids, Tensor& words, std::optional<Tensor>& positions, int first_position, Tensor& metadata,
                         Tensor& pieces, Tensor& text_of_token, Tensor& blocks)
{
    const Call call("ragged_embed", words);
    call.require(ids.scalar_type() == at::kInt || ids.scalar_type() == at::kLong, "input_ids must be int32 or int64");
    require_32_bit_offsets(call, output);
    const kernels::Ragged r = Batch{metadata, pieces, text_of_token, blocks}.checked(call, ids.numel(), 1);
    const BatchWrapperCPP batch{pointer<RaggedBatchDescriptor>(metadata), pointer<InflightSeqDescriptor>(pieces), r.text_of_token};
    const Tensor result = rows(call, output, "the output", ids.numel(), call.width()),
                 table = rows(call, words, "the embedding", call.rows(), call.width());
    const Tensor wide_ids = call.check(ids.to(at::kLong).contiguous(), "input_ids", at::kLong);
    Tensor added;
    if (positions)
        require_32_bit_offsets(call, *positions),
            added = rows(call, *positions, "the position embedding", positions->size(0), call.width());
    if (!ids.numel()) return;
    with_upstream_type(call, [&](auto element) {
        using T = decltype(element);
        launch_ragged_embed_kernel<int64_t, T>(pointer<T>(result), pointer<int64_t>(wide_ids), pointer<T>(table), pointer<T>(added), batch,
                                               ids.numel(), call.width(), call.rows(), positions ? positions->size(0) - 1 : 0,
                                               first_position, stream());
    });
    write_back(output, result);
}

inline void gather_for_logits(Tensor& output, Tensor& states, Tensor& metadata, Tensor& pieces)
{
    const Call call("gather_for_logits", states);
    require_32_bit_offsets(call, states), require_32_bit_offsets(call, output);
    elements<int>(call, metadata, "batch_metadata", 2), elements<int>(call, pieces, "seq_metadata", 4);
    const Tensor result = rows(call, output, "the output", output.size(0), call.width()), all = call.input();
    if (!result.numel()) return;
    with_upstream_type(call, [&](auto element) {
        using T = decltype(element);
        launch_logits_gather(pointer<T>(result), pointer<T>(all), pointer<RaggedBatchDescriptor>(metadata),
                             pointer<InflightSeqDescriptor>(pieces), result.size(0), call.width(), stream());
    });
    write_back(output, result);
}

}  // namespace ds_rocm_compat::ragged

#define build_atoms ds_rocm_compat::ragged::build_atoms  // 30e003
#define flash_attn_by_atoms ds_rocm_compat::ragged::flash_attn_by_atoms  // dc3e30
#define gather_for_logits ds_rocm_compat::ragged::gather_for_logits  // d7a020
#define kv_rotary_embeddings ds_rocm_compat::ragged::kv_rotary_embeddings  // a160b0
#define kv_trained_rotary_embeddings ds_rocm_compat::ragged::kv_trained_rotary_embeddings  // d4f0a4
#define linear_kv_copy ds_rocm_compat::ragged::linear_kv_copy  // c7597f
#define moe_gather ds_rocm_compat::ragged::moe_gather  // 7d3a70 a23137
#define moe_scatter ds_rocm_compat::ragged::moe_scatter  // 88e73a
#define ragged_embed ds_rocm_compat::ragged::ragged_embed  // a55e6a 319330
#define top_k_gating ds_rocm_compat::ragged::top_k_gating  // 29f3f8
