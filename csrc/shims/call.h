// Checks the arguments of one call from Python. DeepSpeed's kernels take bare pointers, and trust
// that each is on the GPU, of the right type and size, contiguous and aligned to 16 bytes.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/hip/HIPStream.h>
#include <hip/hip_fp16.h>

#include <forward_list>

#include "../kernels/common/types.h"
#include "torch_ops.h"

namespace ds_rocm_compat {

using at::ScalarType;
using at::Tensor;

constexpr int kVectorBytes = 16;
inline const Tensor kAbsent;

template <typename T>
constexpr ScalarType dtype_of = std::is_same_v<T, float>    ? at::kFloat
                                : std::is_same_v<T, __half> ? at::kHalf
                                                            : at::kBFloat16;

inline hipStream_t stream() { return c10::hip::getCurrentHIPStream().stream(); }

// Null for an absent tensor.
template <typename T> T* pointer(const Tensor& tensor) { return tensor.defined() ? static_cast<T*>(tensor.data_ptr()) : nullptr; }

inline void* data(const Tensor& tensor) { return pointer<void>(tensor); }

inline kernels::Type type_of(ScalarType dtype)
{
    return dtype == at::kFloat ? kernels::Type::Float32 : dtype == at::kHalf ? kernels::Type::Float16 : kernels::Type::BFloat16;
}

inline kernels::Array array(const Tensor& tensor) { return {data(tensor), type_of(tensor.scalar_type())}; }

inline bool is_aligned(const Tensor& tensor) { return reinterpret_cast<uintptr_t>(tensor.data_ptr()) % kVectorBytes == 0; }

// As `as_strided`, from the tensor's own start. Torch's dispatcher would take a fifth of a small call's time for each.
inline Tensor view_of(const Tensor& tensor, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t offset = 0)
{
    Tensor view =
        at::detail::make_tensor<c10::TensorImpl>(c10::TensorImpl::VIEW, c10::Storage(tensor.storage()), tensor.key_set(), tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, tensor.storage_offset() + offset);
    return view;
}

// As `at::empty` on the current GPU, which does just this once it has been dispatched.
inline Tensor empty_on_gpu(at::IntArrayRef sizes, ScalarType dtype)
{
    return at::detail::empty_generic(sizes, at::detail::getCUDAHooks().getCUDADeviceAllocator(),
                                     c10::DispatchKeySet(c10::DispatchKey::CUDA), dtype, {});
}

// Finishes an in-place call whose kernel may have worked on an aligned copy.
inline const Tensor& write_back(const Tensor& target, const Tensor& computed)
{
    if (!target.is_same(computed)) target.copy_(computed);
    return target;
}

// It lends tensors out by reference: counting their owners would be most of its work.
class Call {
public:
    // `lead` is the call's first tensor. It sets the device, and the shape that others are held to.
    Call(const char* function, const Tensor& lead, ScalarType dtype) : function_(function), lead_(lead), dtype_(dtype)
    {
        require(lead.is_cuda(), "its tensors must be on the GPU, not on ", lead.device());
        require(dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16, "it serves float32, float16 and bfloat16, not ",
                dtype);
        require(lead.dim() > 0, "its input must have a dimension");
        if (c10::impl::getDeviceGuardImpl(at::kCUDA)->getDevice() != lead.device()) device_.reset_device(lead.device());
    }

    Call(const char* function, const Tensor& lead) : Call(function, lead, lead.scalar_type()) {}
    template <typename... Rest> Call(const char*, Tensor&&, Rest...) = delete;

    template <typename... Parts> void require(bool holds, const Parts&... complaint) const
    {
        if (!holds) refuse(complaint...);
    }

    int64_t width() const { return lead_.size(-1); }
    int64_t rows() const { return width() ? lead_.numel() / width() : 0; }
    at::TensorOptions options() const { return lead_.options().dtype(dtype_); }
    ScalarType dtype() const { return dtype_; }
    kernels::Type type() const { return type_of(dtype_); }
    Tensor empty(at::IntArrayRef sizes) const { return empty_on_gpu(sizes, dtype_); }
    Tensor floats(int64_t count) const { return empty_on_gpu({count}, at::kFloat); }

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

    // The tensor, or a copy that lasts as long as this call.
    const Tensor& aligned(const Tensor& tensor) const
    {
        return tensor.is_contiguous() && is_aligned(tensor) ? tensor : copies_.emplace_front(tensor.clone(at::MemoryFormat::Contiguous));
    }

    const Tensor& shaped(const Tensor& tensor, const char* name, at::IntArrayRef sizes) const
    {
        require(tensor.sizes() == sizes, name, " must have shape ", sizes, ", not ", tensor.sizes());
        return aligned(check(tensor, name));
    }

    const Tensor& input() const { return aligned(check(lead_, "input")); }
    const Tensor& like_input(const Tensor& tensor, const char* name) const { return shaped(tensor, name, lead_.sizes()); }

    // It keeps its shape.
    const Tensor& vector(const Tensor& tensor, const char* name, int64_t length) const
    {
        require(tensor.numel() == length, name, " must have ", length, " elements, not ", tensor.numel());
        return aligned(check(tensor, name));
    }

    const Tensor& per_column(const Tensor& tensor, const char* name) const { return vector(tensor, name, width()); }

private:
    // Out of line, as it is most of the code that the compiler would otherwise work through.
    template <typename... Parts> [[noreturn, gnu::noinline, gnu::cold]] void refuse(const Parts&... complaint) const
    {
        throw std::runtime_error(c10::str(function_, ": ", complaint...));
    }

    const char* function_;
    const Tensor& lead_;
    ScalarType dtype_;
    c10::OptionalDeviceGuard device_;
    c10::impl::ExcludeDispatchKeyGuard plain_operators_{c10::autocast_dispatch_keyset | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
    mutable std::forward_list<Tensor> copies_;
};

// Makes `Typed<f>::call<T>` out of `f(dtype, ...)`, for DeepSpeed's `*_fp32`, `*_fp16` and `*_bf16` names.
template <auto function> struct Typed;

template <typename Result, typename... Arguments, Result (*function)(ScalarType, Arguments...)> struct Typed<function> {
    template <typename T> static Result call(Arguments... arguments) { return function(dtype_of<T>, arguments...); }
};

}  // namespace ds_rocm_compat
