// Stands in for libtorch_hip: gives a CPU torch a "cuda" device whose memory is the CPU runtime's.
// Torch's own operators run their CPU kernels on that memory.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>
#include <torch/version.h>

#include "runtime.h"

extern "C" int hipGetDevice(int*);
extern "C" int hipSetDevice(int);

namespace at {
namespace {

Device current_device()
{
    int index;
    TORCH_CHECK(hipGetDevice(&index) == 0, "No HIP GPUs are available");
    return Device(kCUDA, index);
}

std::atomic<int64_t> bytes_in_use, most_bytes_in_use;

struct Block {
    void* address;
    int64_t bytes;
    ~Block() { bytes_in_use -= bytes, rig::release(address); }
};

struct DeviceMemory final : Allocator {
    DataPtr allocate(size_t bytes) override
    {
        const Device device = current_device();
        void* address = bytes ? rig::allocate(bytes) : nullptr;
        TORCH_CHECK(address || !bytes, "HIP out of memory");
        most_bytes_in_use = std::max<int64_t>(most_bytes_in_use, bytes_in_use += bytes);
        return {address, new Block{address, int64_t(bytes)}, [](void* block) { delete static_cast<Block*>(block); }, device};
    }
    void copy_data(void* to, const void* from, size_t bytes) const override { memcpy(to, from, bytes); }
} device_memory;

struct Guard final : c10::impl::DeviceGuardImplInterface {
    DeviceType type() const override { return kCUDA; }
    Device getDevice() const override { return current_device(); }
    void setDevice(Device device) const override { TORCH_CHECK(hipSetDevice(device.index()) == 0, "invalid device ordinal"); }
    void uncheckedSetDevice(Device device) const noexcept override { hipSetDevice(device.index()); }
    Device exchangeDevice(Device device) const override
    {
        const Device previous = getDevice();
        setDevice(device);
        return previous;
    }
    Stream getStream(Device device) const noexcept override { return Stream(Stream::DEFAULT, device); }
    Stream getDefaultStream(Device device) const override { return getStream(device); }
    Stream exchangeStream(Stream stream) const noexcept override { return stream; }
    DeviceIndex deviceCount() const noexcept override { return rig_gpu_count(); }
    void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
    void block(void*, const Stream&) const override {}
    bool queryEvent(void*) const override { return true; }
    bool queryStream(const Stream&) const override { return true; }
    void synchronizeStream(const Stream&) const override {}
};

struct RigHooks final : CUDAHooksInterface {
    explicit RigHooks(CUDAHooksArgs) {}
#if TORCH_VERSION_MINOR < 6
    void initCUDA() const override {}
#else
    void init() const override {}
#endif
#if TORCH_VERSION_MINOR >= 7
    bool isBuilt() const override { return true; }
    bool isAvailable() const override { return hasCUDA(); }
#endif
    bool hasCUDA() const override { return rig_gpu_count() > 0; }
    bool hasROCM() const override { return true; }
    bool hasPrimaryContext(DeviceIndex) const override { return true; }
    int getNumGPUs() const override { return rig_gpu_count(); }
    Device getDeviceFromPtr(void*) const override { return at::current_device(); }
    Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
    Allocator* getCUDADeviceAllocator() const override { return &device_memory; }
};

Tensor empty(IntArrayRef sizes, std::optional<ScalarType> dtype, std::optional<Layout>, std::optional<Device> device,
             std::optional<bool>, std::optional<MemoryFormat> format)
{
    const c10::OptionalDeviceGuard guard(device);
    return detail::empty_generic(sizes, &device_memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype), format);
}

Tensor empty_strided(IntArrayRef sizes, IntArrayRef strides, std::optional<ScalarType> dtype, std::optional<Layout>,
                     std::optional<Device> device, std::optional<bool>)
{
    const c10::OptionalDeviceGuard guard(device);
    return detail::empty_strided_generic(sizes, strides, &device_memory, DispatchKeySet(DispatchKey::CUDA), dtype_or_default(dtype));
}

// Shows one call's device tensors to a CPU kernel, and takes its results back.
class HostCall {
public:
    IValue to_host(const IValue& value)
    {
        if (value.isDevice() && value.toDevice().is_cuda()) return device_ = value.toDevice(), Device(kCPU);
        if (value.isTensor()) return alias(value.toTensor());
        return value.isList() ? each(value, &HostCall::to_host) : value;
    }

    IValue to_device(const IValue& value)
    {
        if (value.isList()) return each(value, &HostCall::to_device);
        if (!value.isTensor() || !value.toTensor().defined()) return value;
        const Tensor& host = value.toTensor();
        for (auto& [original, seen] : aliases_) {
            if (!seen.is_same(host)) continue;
            if (original.sizes() != host.sizes()) original.resize_(host.sizes()).copy_(Tensor(host));  // an out= grew
            return original;
        }
        return empty_strided(host.sizes(), host.strides(), host.scalar_type(), {}, device_, {}).copy_(host);
    }

private:
    IValue each(const IValue& list, IValue (HostCall::*convert)(const IValue&))
    {
        c10::impl::GenericList converted(list.toList().elementType());
        for (const IValue& item : list.toListRef()) converted.push_back((this->*convert)(item));
        return converted;
    }

    Tensor alias(const Tensor& tensor)
    {
        if (!tensor.defined() || !tensor.is_cuda()) return tensor;
        device_ = tensor.device();
        Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(),
                        DataPtr(tensor.storage().mutable_data(), kCPU), c10::GetCPUAllocator(), true);
        Tensor host = detail::make_tensor<TensorImpl>(std::move(storage), DispatchKeySet(DispatchKey::CPU), tensor.dtype());
        host.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
        aliases_.emplace_back(tensor, host);
        return host;
    }

    std::vector<std::pair<Tensor, Tensor>> aliases_;
    Device device_ = Device(kCUDA);
};

void run_as_is(const c10::OperatorHandle& op, torch::jit::Stack* stack)
{
    const IValue& first = *(stack->end() - op.schema().arguments().size());
    c10::OptionalDeviceGuard guard;  // resize_ allocates
    if (first.isTensor() && first.toTensor().is_cuda()) guard.reset_device(first.toTensor().device());
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack)
{
    if (const char* fault = rig_take_fault()) TORCH_CHECK(false, "GPU fault: ", fault);
    const auto& schema = op.schema();
    const bool may_mix_devices = schema.name() == "aten::copy_" || schema.name().find("index") != std::string::npos;
    // Only a GPU's softmax goes from half to float, and back.
    IValue* arguments = &*(stack->end() - schema.arguments().size());
    if ((schema.name() == "aten::_softmax" || schema.name() == "aten::_log_softmax") && arguments[2].toBool())
        arguments[0] = arguments[0].toTensor().to(kFloat), arguments[2] = false;
    const bool narrows = schema.name().find("softmax_backward_data") != std::string::npos && arguments[3].toScalarType() == kHalf &&
                         arguments[0].toTensor().scalar_type() == kFloat;
    if (narrows) arguments[3] = kFloat;
    HostCall call;
    for (auto value = stack->end() - schema.arguments().size(); value != stack->end(); ++value) {
        const bool on_host = value->isTensor() && value->toTensor().defined() && value->toTensor().is_cpu() && value->toTensor().dim();
        TORCH_CHECK(may_mix_devices || !on_host, "Expected all tensors to be on the same device, in ", schema.name());
        *value = call.to_host(*value);
    }
    run_as_is(op, stack);
    for (auto value = stack->end() - schema.returns().size(); value != stack->end(); ++value) *value = call.to_device(*value);
    if (narrows) stack->back() = stack->back().toTensor().to(kHalf);
}

// Torch picks its attention kernel in code that only a GPU build has. Here, CDNA has the CPU's fused one, and RDNA has none.
bool has_fused_attention() { return rig_gpu_arch(current_device().index())[3] == '9'; }

void choose_attention(const c10::OperatorHandle& op, torch::jit::Stack* stack)
{
    torch::jit::drop(*stack, op.schema().arguments().size());
    stack->emplace_back(int64_t(has_fused_attention()));  // SDPBackend: 0 is math, and 1 is flash
}

// By copies that autograd can follow.
void attend_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack)
{
    const auto arguments = stack->end() - op.schema().arguments().size();
    const Device device = arguments->toTensor().device();
    for (auto value = arguments; value != stack->end(); ++value)
        if (value->isTensor() && value->toTensor().defined()) *value = value->toTensor().cpu();
    op.callBoxed(stack);
    stack->back() = stack->back().toTensor().to(device);
}

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library)
{
    library.impl("scaled_dot_product_attention", torch::CppFunction::makeFromBoxedFunction<attend_on_host>());
}

// Views and changes of storage touch no data, and their CPU kernels suit any device.
bool only_describes(const c10::FunctionSchema& schema)
{
    const auto* alias = schema.returns().empty() ? nullptr : schema.returns()[0].alias_info();
    return (alias && !alias->isWrite()) || schema.name() == "aten::resize_" || schema.name() == "aten::set_" ||
           schema.name() == "aten::is_set_to";
}

TORCH_LIBRARY_IMPL(aten, CUDA, library)
{
    using torch::CppFunction;
    c10::SetAllocator(kCUDA, &device_memory);
    library.impl("empty.memory_format", empty);
    library.impl("empty_strided", empty_strided);
    library.impl("record_stream", [](Tensor&, Stream) {});
    library.impl("_fused_sdp_choice", CppFunction::makeFromBoxedFunction<choose_attention>());
    library.impl("scaled_dot_product_attention", CppFunction::makeFromBoxedFunction<attend_on_host>());
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const auto& name : dispatcher.getAllOpNames()) {
        const auto op = dispatcher.findSchema(name);
        if (!op || name.name.rfind("aten::", 0) != 0 || op->hasKernelForDispatchKey(DispatchKey::CUDA)) continue;
        if (!op->hasKernelForDispatchKey(DispatchKey::CPU) && name.name != "aten::copy_") continue;
        library.impl(toString(name).c_str(), only_describes(op->schema()) ? CppFunction::makeFromBoxedFunction<run_as_is>()
                                                                          : CppFunction::makeFromBoxedFunction<run_on_host>());
    }
}

}  // namespace

extern "C" int64_t rig_bytes_in_use() { return bytes_in_use; }
extern "C" int64_t rig_most_bytes_in_use() { return most_bytes_in_use; }
extern "C" void rig_reset_most_bytes() { most_bytes_in_use = bytes_in_use.load(); }

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
C10_REGISTER_TYPED_CLASS(CUDAHooksRegistry, "CUDAHooks", RigHooks);

}  // namespace at
