// Stands in for libc10_hip: the device and stream functions that extensions call.
#include <ATen/hip/impl/HIPCachingAllocatorMasqueradingAsCUDA.h>
#include <c10/hip/HIPException.h>
#include <c10/hip/HIPFunctions.h>
#include <c10/hip/HIPStream.h>

#include "runtime.h"

namespace c10::hip {

DeviceIndex device_count() noexcept { return rig_gpu_count(); }

DeviceIndex current_device()
{
    int device;
    TORCH_CHECK(hipGetDevice(&device) == hipSuccess, "No HIP GPUs are available");
    return device;
}

HIPStream getCurrentHIPStream(DeviceIndex device)
{
    const Device where(DeviceType::HIP, device < 0 ? current_device() : device);
    return HIPStream(HIPStream::UNCHECKED, Stream(Stream::DEFAULT, where));
}

HIPStream getDefaultHIPStream(DeviceIndex device) { return getCurrentHIPStream(device); }
HIPStream getStreamFromPool(bool, DeviceIndex device) { return getCurrentHIPStream(device); }
HIPStream getStreamFromPool(int, DeviceIndex device) { return getCurrentHIPStream(device); }
void setCurrentHIPStream(HIPStream) {}
void warn_or_error_on_sync() {}
void HIPCachingAllocatorMasqueradingAsCUDA::recordStreamMasqueradingAsCUDA(const DataPtr&, HIPStreamMasqueradingAsCUDA) {}
hipStream_t HIPStream::stream() const { return nullptr; }

void c10_hip_check_implementation(int32_t error, const char*, const char*, int, bool)
{
    TORCH_CHECK(error == hipSuccess, "HIP error: ", hipGetErrorString(hipError_t(error)));
}

}  // namespace c10::hip
