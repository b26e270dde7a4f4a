// For the BERT layer of the training ops.
#pragma once

#include "../../kernels/attention/softmax.h"
#include "../call.h"

namespace ds_rocm_compat::training {

// Upstream's softmax skips or repeats rows unless they fill its blocks.
template <typename T> void masked_softmax(T* scores, const T* mask, int batch, int heads, int tokens, hipStream_t stream)
{
    kernels::softmax(
        {{scores, type_of(dtype_of<T>)}, tokens, {mask, tokens, 0, 0, 1}, {}, 1, batch, heads, tokens, tokens, -tokens, tokens}, stream);
}

// The layer's kernels round their grids down, and would leave the remainder unwritten.
template <typename T, typename Layer>
void check_forward(const std::shared_ptr<Layer>& layer, const Tensor& input, const Tensor& mask, std::initializer_list<Tensor> weights)
{
    const Call call("transformer forward", input, dtype_of<T>);
    call.require(layer != nullptr, "no layer has this id");
    const int64_t width = layer->GetHiddenSize(), heads = layer->GetNumHeads(), inner = layer->GetIntermediateSize();
    call.require(input.dim() == 3 && call.width() == width, "the input must be [batch, tokens, ", width, "], not ", input.sizes());
    call.require(input.size(1) % 16 == 0, "the tokens must be a multiple of 16, not ", input.size(1));
    call.require(width % 32 == 0 && width % (8 * heads) == 0 && inner % 8 == 0,
                 "the hidden size must be a multiple of 32, and the head and intermediate sizes multiples of 8");
    const int64_t passes = (width * sizeof(T) / kVectorBytes + 1023) / 1024;
    call.require(heads % passes == 0, "at this hidden size, the heads must be a multiple of ", passes);
    call.require(!layer->GeluCheckpoint() || inner % width == 0,
                 "gelu_checkpoint needs an intermediate size that is a multiple of the hidden size");
    call.check(input, "input");
    call.vector(mask, "the mask, with one value for each token,", call.rows());
    for (const Tensor& weight : weights) call.check(weight, "each parameter");
}

}  // namespace ds_rocm_compat::training
