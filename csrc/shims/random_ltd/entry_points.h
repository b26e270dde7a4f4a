// Included just before random_ltd's pt_binding.cpp defines its module.
#pragma once

#include "../copies.h"

namespace ds_rocm_compat::random_ltd {

// Upstream's sort overruns its shared memory beyond 2048 tokens.
inline Tensor token_sort(Tensor& ids, int64_t original_tokens)
{
    const Call call("token_sort_", ids, at::kFloat);
    if (ids.scalar_type() != at::kInt || !ids.is_contiguous() || !ids.numel() || call.width() > kernels::kLongestSortedRow)
        return ids.copy_(std::get<0>(ids.sort(-1)));
    kernels::sort_rows(pointer<int>(ids), call.rows(), call.width(), original_tokens, stream());
    return ids;
}

// Upstream's kernels follow any index. A check waits for the GPU, so it is made once for the tensor that holds the
// indices of all layers, and again only when torch has seen that change.
inline void check_range(const Call& call, const Tensor& indices, int64_t tokens)
{
    const auto in_range = [&](const Tensor& t) { return t.ge(0).logical_and(t.lt(tokens)).all().is_nonzero(); };
    if (!indices.is_inference()) {
        thread_local c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> checked(Tensor().getIntrusivePtr());
        thread_local std::tuple<int64_t, int64_t, void*> state;
        const at::TensorBase& all = indices.is_view() ? indices._base() : indices;
        const auto now = std::tuple(all._version(), tokens, all.data_ptr());
        if (checked._unsafe_get_target() == all.unsafeGetTensorImpl() && state == now) return;
        if (all.scalar_type() == indices.scalar_type() && in_range(Tensor(all))) {
            checked = all.getIntrusivePtr(), state = now;
            return;
        }
    }
    call.require(in_range(indices), "indices must be from 0 to ", tokens - 1);
}

// Gives the shape of the activations that are kept.
inline std::array<int64_t, 3> check_indices(const Call& call, const Tensor& activations, const Tensor& indices, bool batch_first)
{
    call.require(activations.dim() == 3 && indices.dim() == 2 && indices.size(0) == activations.size(!batch_first), "indices of shape ",
                 indices.sizes(), " do not fit activations of shape ", activations.sizes());
    check_range(call, call.check(indices, "indices", at::kInt), activations.size(batch_first));
    return {indices.size(!batch_first), indices.size(batch_first), call.width()};
}

// As torch's gather and scatter take them.
inline Tensor spread(const Call& call, const Tensor& indices, bool batch_first)
{
    return (batch_first ? indices : indices.t()).to(at::kLong).unsqueeze(2).expand({-1, -1, call.width()});
}

inline Tensor token_gather(Tensor& activations, Tensor& indices, bool batch_first)
{
    const Call call("token_gather", activations);
    check_indices(call, activations, indices, batch_first);
    Tensor values = call.input(), rows = indices.contiguous();
    return call.vectorises(call.width()) ? ::token_gather(values, rows, batch_first)
                                         : values.gather(batch_first, spread(call, indices, batch_first));
}

inline Tensor token_scatter(Tensor& activations, Tensor& retained, Tensor& indices, bool batch_first)
{
    const Call call("token_scatter_", activations);
    Tensor source = call.shaped(retained, "layer_activations", check_indices(call, activations, indices, batch_first));
    Tensor values = call.input(), rows = indices.contiguous();
    return write_back(activations, call.vectorises(call.width())
                                       ? ::token_scatter_(values, source, rows, batch_first)
                                       : values.scatter_(batch_first, spread(call, indices, batch_first), source));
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
    const Tensor picks = call.check(indices.scalar_type() == at::kInt ? indices : indices.to(at::kInt), "indices", at::kInt).contiguous();
    call.require(picks.numel() <= INT32_MAX && mask.element_size() <= 8, "the tensor is too large");
    const int layers = picks.size(0), batch = picks.size(1), kept = picks.size(2);
    const Tensor masks = empty_on_gpu({layers, batch, 1, kept, kept}, mask.scalar_type());
    kernels::Pick pick{data(mask), data(masks), pointer<int>(picks), int(mask.element_size()), layers * batch, batch, kept};
    pick.strides[0] = mask.stride(0), pick.strides[1] = mask.stride(2), pick.strides[2] = mask.stride(3);
    launch(pick, stream());
    return masks;
}

inline Tensor mask_gather_gpt(Tensor& mask, int tokens)
{
    const Call call("mask_gather_gpt", mask, at::kFloat);
    check_square(call, mask);
    call.require(tokens >= 0 && tokens <= mask.size(2), "the mask has ", mask.size(2), " tokens, and not ", tokens);
    return padded_copy(call, mask, {mask.size(0), 1, tokens, tokens}, mask.strides(), tokens, tokens);
}

}  // namespace ds_rocm_compat::random_ltd

#define mask_gather_bert ds_rocm_compat::random_ltd::mask_gather_bert  // bb046b
#define mask_gather_gpt ds_rocm_compat::random_ltd::mask_gather_gpt  // e30dd2
#define token_gather ds_rocm_compat::random_ltd::token_gather  // c82bdb
#define token_scatter_ ds_rocm_compat::random_ltd::token_scatter  // 284026
#define token_sort_ ds_rocm_compat::random_ltd::token_sort  // bae967
