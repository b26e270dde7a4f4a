// The matmuls of a prompt or of a large batch. torch computes them, with the library and the tuning that it prefers.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/mm.h>
#include <c10/core/InferenceMode.h>

#include "call.h"

namespace ds_rocm_compat::decoder {

class Matmuls {
public:
    explicit Matmuls(const Call& call) : call_(call), device_(c10::DeviceType::CUDA, call.device) {}

    // The sums last until the next call, or until `release`.
    Sums operator()(const Linear& linear, const void* operand)
    {
        const c10::InferenceMode without_autograd;
        const c10::impl::ExcludeDispatchKeyGuard without_autocast(c10::autocast_dispatch_keyset);
        release();
        const at::Tensor x = tensor_at(operand, call_.operand.type, {call_.rows(), linear.inputs}, {linear.inputs, 1});
        Sums sums{{}, call_.operand.type};
        for (int i = 0; i < 3 && linear.parts[i].outputs; i++) {
            sums_[i] = linear.integers.kernels ? by_integers(x, linear, i) : by_plain_weights(x, linear, i);
            sums.parts[i] = sums_[i].const_data_ptr();
        }
        return sums;
    }

    void release()
    {
        for (at::Tensor& part : sums_) part.reset();
    }

private:
    static constexpr int kMostDequantized = 1 << 26;  // weights at once, which only a head exceeds

    at::Tensor by_plain_weights(const at::Tensor& x, const Linear& linear, int part) const
    {
        const int64_t inputs = linear.inputs, outputs = linear.parts[part].outputs;
        const int64_t strides[] = {linear.inputs_first ? outputs : 1, linear.inputs_first ? 1 : inputs};
        const at::Tensor weight = tensor_at(linear.parts[part].weight, linear.type, {inputs, outputs}, strides);
        return at::mm(x, linear.type == call_.operand.type ? weight : weight.to(x.scalar_type()));
    }

    at::Tensor by_integers(const at::Tensor& x, const Linear& linear, int part) const
    {
        const int outputs = linear.parts[part].outputs,
                  at_once = std::min(outputs, std::max(kMostDequantized / linear.inputs / 64, 1) * 64);
        const at::Tensor room = x.new_empty({at_once, linear.inputs}), sums = x.new_empty({call_.rows(), outputs});
        for (int first = 0; first < outputs; first += at_once) {
            const int rows = std::min(at_once, outputs - first);
            linear.integers.kernels->dequantize(linear, part, first, rows, {room.mutable_data_ptr(), call_.operand.type}, call_.stream);
            at::Tensor columns = sums.narrow(1, first, rows);
            at::mm_out(columns, x, room.as_strided({linear.inputs, rows}, {1, linear.inputs}));
        }
        return sums;
    }

    at::Tensor tensor_at(const void* data, Type type, at::IntArrayRef sizes, at::IntArrayRef strides) const
    {
        const at::ScalarType dtype = type == Type::Float32 ? at::kFloat : type == Type::Float16 ? at::kHalf : at::kBFloat16;
        const at::TensorOptions options = at::TensorOptions(dtype).device(device_);
        return at::for_blob(const_cast<void*>(data), sizes).strides(strides).options(options).target_device(device_).make_tensor();
    }

    const Call& call_;
    const c10::Device device_;
    at::Tensor sums_[3];
};

}  // namespace ds_rocm_compat::decoder
