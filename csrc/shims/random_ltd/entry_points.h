// Included just before random_ltd's pt_binding.cpp defines its module.
#pragma once

#include "../call.h"

namespace ds_rocm_compat::random_ltd {

// Upstream's sort overruns its shared memory beyond 2048 tokens.
inline Tensor token_sort(Tensor& ids, int64_t /*original_tokens*/) { return ids.copy_(std::get<0>(ids.sort(-1))); }

// Upstream's kernels follow any index. This waits for the GPU, which is the price of an error that can be caught.
inline void check_range(const Call& call, const Tensor& indices, int64_t tokens)
{
    call.require(indices.ge(0).logical_and(indices.lt(tokens)).all().is_nonzero(), "indices must be from 0 to ", tokens - 1);
}

// The indices as torch's gather and scatter take them for these activations.
inline Tensor spread(const Call& call, const Tensor& activations, const Tensor& indices, bool batch_first)
{
    call.require(activations.dim() == 3 && indices.dim() == 2 && indices.size(0) == activations.size(!batch_first), "indices of shape ",
                 indices.sizes(), " do not fit activations of shape ", activations.sizes());
    check_range(call, call.check(indices, "indices", at::kInt), activations.size(batch_first));
    return (batch_first ? indices : indices.t()).to(at::kLong).unsqueeze(2).expand({-1, -1, call.width()});
}

inline Tensor token_gather(Tensor& activations, Tensor& indices, bool batch_first)
{
    const Call call("token_gather", activations);
    const Tensor index = spread(call, activations, indices, batch_first);
    Tensor values = call.input(), rows = indices.contiguous();
    return call.vectorises(call.width()) ? ::token_gather(values, rows, batch_first) : values.gather(batch_first, index);
}

inline Tensor token_scatter(Tensor& activations, Tensor& retained, Tensor& indices, bool batch_first)
{
    const Call call("token_scatter_", activations);
    const Tensor index = spread(call, activations, indices, batch_first);
    Tensor values = call.input(), source = call.shaped(retained, "layer_activations", index.sizes()), rows = indices.contiguous();
    return write_back(activations, call.vectorises(call.width()) ? ::token_scatter_(values, source, rows, batch_first)
                                                                 : values.scatter_(batch_first, index, source));
}

inline void check_square(const Call& call, const Tensor& mask)
{
    call.require(mask.dim() == 4 && mask.size(1) == 1 && mask.size(2) == mask.size(3), "the mask must be [batch, 1, tokens, tokens], not ",
                 mask.sizes());
}

// Upstream uses the first layer's indices for every layer.
inline Tensor mask_gather_bert(Tensor& mask, Tensor& indices)
{
    const Call call("mask_gather_bert", mask, at::kFloat);
    check_square(call, mask);
    call.require(indices.dim() == 3 && indices.size(1) == mask.size(0), "indices must be [layers, batch, tokens], not ", indices.sizes());
    check_range(call, indices, mask.size(2));
    const Tensor index = indices.to(at::kLong).unsqueeze(2);
    const Tensor rows = mask.unsqueeze(0).take_along_dim(index.unsqueeze(4), 3);
    return rows.take_along_dim(index.unsqueeze(3), 4);
}

inline Tensor mask_gather_gpt(Tensor& mask, int tokens)
{
    const Call call("mask_gather_gpt", mask, at::kFloat);
    check_square(call, mask);
    return mask.narrow(2, 0, tokens).narrow(3, 0, tokens).clone(at::MemoryFormat::Contiguous);
}

}  // namespace ds_rocm_compat::random_ltd

#define mask_gather_bert ds_rocm_compat::random_ltd::mask_gather_bert  // bb046b
#define mask_gather_gpt ds_rocm_compat::random_ltd::mask_gather_gpt  // e30dd2
#define token_gather ds_rocm_compat::random_ltd::token_gather  // c82bdb
#define token_scatter_ ds_rocm_compat::random_ltd::token_scatter  // 284026
#define token_sort_ ds_rocm_compat::random_ltd::token_sort  // bae967
