// The engine's routing of tokens to experts and back, for any number of experts, choices and channels.
#pragma once

#include "../../kernels/moe/moe.h"
#include "batch.h"

namespace ds_rocm_compat::ragged {

// `shape` is [tokens, choices].
inline kernels::Routing routing_for(const Call& call, const Tensor& shape, const Tensor& counts)
{
    call.require(shape.dim() == 2 && shape.size(1) > 0 && shape.size(1) <= counts.numel(), "each token must choose from 1 to ",
                 counts.numel(), " experts");
    call.require(shape.numel() && shape.numel() < 1 << 23, "it serves from 1 to 8 million choices at once");
    return {int(shape.size(0)), int(counts.numel()), int(shape.size(1)), elements<int>(call, counts, "expert_counts", 1)};
}

template <typename T> T* per_choice(const Call& call, const kernels::Routing& r, const Tensor& tensor, const char* name)
{
    call.require(tensor.sizes() == at::IntArrayRef{r.tokens, r.choices}, name, " must have shape [", r.tokens, ", ", r.choices, "], not ",
                 tensor.sizes());
    return elements<T>(call, tensor, name, 1);
}

inline void top_k_gating(Tensor& counts, Tensor& scores, Tensor& chosen, Tensor& offsets, Tensor& logits, Tensor& metadata)
{
    const Call call("top_k_gating", logits);
    kernels::Routing r = routing_for(call, scores, counts);
    r.scores = per_choice<float>(call, r, scores, "scores");
    r.chosen = per_choice<int>(call, r, chosen, "assignments"), r.offsets = per_choice<int>(call, r, offsets, "offsets");
    kernels::choose_experts(r, array(call.shaped(logits, "logits", {r.tokens, r.experts})),
                            elements<int>(call, metadata, "batch_metadata", 2), stream());
}

inline void moe_scatter(Tensor& by_slot, Tensor& ends, Tensor& slots, Tensor& by_token, Tensor& counts, Tensor& chosen, Tensor& offsets)
{
    const Call call("moe_scatter", by_token);
    require_16_bits(call);
    kernels::Routing r = routing_for(call, chosen, counts);
    r.ends = elements<int64_t>(call, ends, "expert_cumsum", r.experts), r.slots = per_choice<int>(call, r, slots, "mapped_slots");
    r.chosen = per_choice<int>(call, r, chosen, "assignments"), r.offsets = per_choice<int>(call, r, offsets, "offsets");
    const Tensor from = rows(call, by_token, "activations", r.tokens, call.width()),
                 to = rows(call, by_slot, "moe_input", chosen.numel(), call.width());
    kernels::scatter(r, from.data_ptr(), to.data_ptr(), call.width(), stream());
    write_back(by_slot, to);
}

inline void moe_gather(Tensor& by_token, const Tensor& by_slot, const Tensor& scores, const Tensor& slots, const Tensor& counts,
                       bool normalises)
{
    const Call call("moe_gather", by_slot);
    require_16_bits(call);
    kernels::Routing r = routing_for(call, slots, counts);
    r.scores = per_choice<float>(call, r, scores, "scores"), r.slots = per_choice<int>(call, r, slots, "mapped_slots");
    const Tensor from = rows(call, by_slot, "moe_output", slots.numel(), call.width()),
                 to = rows(call, by_token, "layer_output", r.tokens, call.width());
    kernels::gather(r, from.data_ptr(), array(to), call.width(), normalises, stream());
    write_back(by_token, to);
}

}  // namespace ds_rocm_compat::ragged
