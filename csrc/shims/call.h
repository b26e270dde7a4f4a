// Checks the arguments of one call from Python. DeepSpeed's kernels take bare pointers, and trust
// that each is on the GPU, of the right type and size, contiguous and aligned to 16 bytes.
#pragma once

#include <c10/core/DeviceGuard.h>
#include <c10/core/GradMode.h>
#include <c10/hip/HIPStream.h>
#include <hip/hip_fp16.h>

#include "torch_ops.h"

namespace ds_rocm_compat {

using at::ScalarType;
using at::Tensor;

constexpr int kVectorBytes = 16;

template <typename T>
constexpr ScalarType dtype_of = std::is_same_v<T, float>    ? at::kFloat
                                : std::is_same_v<T, __half> ? at::kHalf
                                                            : at::kBFloat16;

inline hipStream_t stream() { return c10::hip::getCurrentHIPStream().stream(); }

// Null for an absent tensor.
template <typename T> T* pointer(const Tensor& tensor) { return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr; }

inline Tensor aligned(const Tensor& tensor)
{
    const bool as_is = tensor.is_contiguous() && reinterpret_cast<uintptr_t>(tensor.data_ptr()) % kVectorBytes == 0;
    return as_is ? tensor : tensor.clone(at::MemoryFormat::Contiguous);
}

// Finishes an in-place call whose kernel may have worked on an aligned copy.
inline Tensor write_back(const Tensor& target, const Tensor& computed)
{
    return target.is_same(computed) ? target : target.copy_(computed);
}

class Call {
public:
    // `lead` is the call's first tensor. It sets the device, and the shape that others are held to.
    Call(const char* function, const Tensor& lead, ScalarType dtype) : function_(function), lead_(lead), dtype_(dtype)
    {
        require(lead.is_cuda(), "its tensors must be on the GPU, not on ", lead.device());
        require(dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16, "it serves float32, float16 and bfloat16, not ",
                dtype);
        require(lead.dim() > 0, "its input must have a dimension");
        device_.reset_device(lead.device());
    }

    Call(const char* function, const Tensor& lead) : Call(function, lead, lead.scalar_type()) {}

    template <typename... Parts> void require(bool holds, const Parts&... complaint) const
    {
        if (!holds) throw std::runtime_error(c10::str(function_, ": ", complaint...));
    }

    int64_t width() const { return lead_.size(-1); }
    int64_t rows() const { return width() ? lead_.numel() / width() : 0; }
    at::TensorOptions options() const { return lead_.options().dtype(dtype_); }

    // Whether DeepSpeed's kernels can walk rows this long: in whole vectors, with 32-bit offsets.
    bool vectorises(int64_t row_length) const
    {
        return row_length * c10::elementSize(dtype_) % kVectorBytes == 0 && lead_.numel() > 0 && lead_.numel() < INT32_MAX - (1 << 20);
    }

    const Tensor& check(const Tensor& tensor, const char* name, ScalarType dtype) const
    {
        require(tensor.device() == lead_.device(), name, " must be on ", lead_.device(), ", not on ", tensor.device());
        require(tensor.scalar_type() == dtype, name, " must be ", dtype, ", not ", tensor.scalar_type());
        return tensor;
    }

    const Tensor& check(const Tensor& tensor, const char* name) const { return check(tensor, name, dtype_); }

    Tensor shaped(const Tensor& tensor, const char* name, at::IntArrayRef sizes) const
    {
        require(tensor.sizes() == sizes, name, " must have shape ", sizes, ", not ", tensor.sizes());
        return aligned(check(tensor, name));
    }

    Tensor input() const { return like_input(lead_, "input"); }
    Tensor like_input(const Tensor& tensor, const char* name) const { return shaped(tensor, name, lead_.sizes()); }

    Tensor vector(const Tensor& tensor, const char* name, int64_t length) const
    {
        require(tensor.numel() == length, name, " must have ", length, " elements, not ", tensor.numel());
        return aligned(check(tensor, name)).view({length});
    }

    Tensor per_column(const Tensor& tensor, const char* name) const { return vector(tensor, name, width()); }

    // Calls `body` with a value of the C++ type of the call's dtype.
    template <typename Body> void dispatch(Body body) const
    {
        if (dtype_ == at::kFloat) body(float());
        else if (dtype_ == at::kHalf) body(__half());
        else body(__hip_bfloat16());
    }

private:
    const char* function_;
    Tensor lead_;
    ScalarType dtype_;
    c10::OptionalDeviceGuard device_;
    c10::NoGradGuard no_grad_;
};

// Makes `Typed<f>::call<T>` out of `f(dtype, ...)`, for DeepSpeed's `*_fp32`, `*_fp16` and `*_bf16` names.
template <auto function> struct Typed;

template <typename Result, typename... Arguments, Result (*function)(ScalarType, Arguments...)> struct Typed<function> {
    template <typename T> static Result call(Arguments... arguments) { return function(dtype_of<T>, arguments...); }
};

}  // namespace ds_rocm_compat
