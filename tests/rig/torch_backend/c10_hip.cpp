// Stands in for libc10_hip: the device and stream functions that extensions call.
#if !RIG_HIPIFY_V2
#include <ATen/hip/impl/HIPCachingAllocatorMasqueradingAsCUDA.h>
#endif
#include <c10/hip/HIPException.h>
#include <c10/hip/HIPFunctions.h>
#include <c10/hip/HIPStream.h>
#include <torch/version.h>

#include "runtime.h"

using Line = std::conditional_t<(TORCH_VERSION_MINOR >= 10), uint32_t, int>;

#if RIG_HIPIFY_V2  // which keeps torch's CUDA names
#define hip cuda
#define HIP CUDA
#define HIPStream CUDAStream
#define getCurrentHIPStream getCurrentCUDAStream
#define getDefaultHIPStream getDefaultCUDAStream
#define setCurrentHIPStream setCurrentCUDAStream
#define c10_hip_check_implementation c10_cuda_check_implementation
#endif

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
#if !RIG_HIPIFY_V2
void HIPCachingAllocatorMasqueradingAsCUDA::recordStreamMasqueradingAsCUDA(const DataPtr&, HIPStreamMasqueradingAsCUDA) {}
#endif
hipStream_t HIPStream::stream() const { return nullptr; }

#if RIG_HAS_ERROR_LOG
CUDAErrorLogCapture::CUDAErrorLogCapture() noexcept {}
void c10_hip_check_implementation(int32_t error, const char*, const char*, Line, bool, CUDAErrorLogCapture*)
#else
void c10_hip_check_implementation(int32_t error, const char*, const char*, Line, bool)
#endif
{
    TORCH_CHECK(error == hipSuccess, "HIP error: ", hipGetErrorString(hipError_t(error)));
}

#if RIG_HIPIFY_V2  // whose device guard is inline, and calls these
hipError_t GetDevice(DeviceIndex* device) { return *device = current_device(), hipSuccess; }
hipError_t SetDevice(DeviceIndex device, bool) { return hipSetDevice(device); }
hipError_t MaybeSetDevice(DeviceIndex device) { return hipSetDevice(device); }
DeviceIndex ExchangeDevice(DeviceIndex device)
{
    const DeviceIndex previous = current_device();
    TORCH_CHECK(hipSetDevice(device) == hipSuccess, "invalid device ordinal");
    return previous;
}
bool CUDAStream::query() const { return true; }
void CUDAStream::synchronize() const {}
extern "C" hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus* status) { return *status = {}, hipSuccess; }
namespace CUDACachingAllocator {
std::atomic<class CUDAAllocator*> allocator;
}
#endif

}  // namespace c10::hip
