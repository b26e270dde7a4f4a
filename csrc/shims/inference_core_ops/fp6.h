// The two FP6 functions of inference_core_ops, on our kernels and in our packing. DeepSpeed's are NVIDIA assembly.
#pragma once

#include "../../kernels/gemv/fp6.h"
#include "../call.h"

namespace ds_rocm_compat::fp6 {

constexpr int64_t kMostTokensByKernel = 16;  // beyond it, unpacking for the matrix cores is quicker

inline void require_shape(const Call& call, int64_t rows, int64_t columns)
{
    call.require(rows > 0 && columns > 0 && columns % kernels::kFp6Run == 0,
                 "the input channels must be a multiple of 32, and the weight is [", rows, ", ", columns, "]");
}

// The weight holds FP6's values as fp16. Gives two bits of each, then four, where the weight was.
inline std::vector<Tensor> preprocess_weight(Tensor& given)
{
    const Tensor on_gpu = given.is_cuda() ? given : given.to(at::kCUDA);
    const Call call("preprocess_weight", on_gpu, at::kHalf);
    call.require(on_gpu.dim() == 2, "the weight must have 2 dimensions");
    require_shape(call, call.rows(), call.width());
    const Tensor weight = call.input(), unpacked = at::empty_like(weight);
    const auto bytes = [&](int bits) { return at::empty({weight.numel() * bits / 8}, weight.options().dtype(at::kByte)); };
    const Tensor last_words = bytes(2), words = bytes(4);
    const kernels::Fp6Matrix matrix{words.data_ptr(), last_words.data_ptr(), nullptr, int(call.rows()), int(call.width())};
    kernels::pack(weight.data_ptr(), matrix, stream());
    kernels::unpack(matrix, array(unpacked), stream());
    call.require(unpacked.equal(weight), "the weight has values that FP6 (e3m2) lacks; quantize it first");
    return {last_words.to(given.device()), words.to(given.device())};
}

inline void cuda_wf6af16_linear(Tensor& output, Tensor& input, Tensor& last_words, Tensor& words, Tensor& scales, Tensor& /*workspace*/,
                                int outputs, int tokens, int inputs, int /*split_k*/)
{
    const Call call("cuda_wf6af16_linear", input);
    call.require(input.scalar_type() != at::kFloat, "it serves float16 and bfloat16");
    require_shape(call, outputs, inputs);
    const auto sized = [&](const Tensor& tensor, const char* name, ScalarType dtype, int64_t count) {
        call.require(tensor.numel() == count, name, " must have ", count, " elements, not ", tensor.numel());
        return call.aligned(call.check(tensor, name, dtype));
    };
    const int64_t count = int64_t(outputs) * inputs;
    const Tensor held[] = {sized(words, "weights_4bit", at::kByte, count / 2), sized(last_words, "weights_2bit", at::kByte, count / 4),
                           sized(scales, "scale", at::kHalf, outputs)};
    const kernels::Fp6Matrix matrix{held[0].data_ptr(), held[1].data_ptr(), held[2].data_ptr(), outputs, inputs};
    Tensor x = call.shaped(input, "hidden_states", {tokens, inputs}), result = call.shaped(output, "output", {tokens, outputs});
    if (tokens > kMostTokensByKernel) {
        const Tensor weight = at::empty({outputs, inputs}, call.options());
        kernels::unpack(matrix, array(weight), stream());
        at::mm_out(result, x, weight.t());
    } else if (tokens) {
        kernels::multiply(matrix, x.data_ptr(), tokens, array(result), stream());
    }
    write_back(output, result);
}

}  // namespace ds_rocm_compat::fp6

using ds_rocm_compat::fp6::cuda_wf6af16_linear;
using ds_rocm_compat::fp6::preprocess_weight;
