// The HIP functions that DeepSpeed's ops call. Everything is synchronous: streams and events do nothing.
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <iostream>
#include <map>
#include <mutex>
#include <sstream>
#include <utility>
#include <vector>

#include "runtime.h"

using rig::Dim3;

namespace {

enum Error { Success = 0, InvalidValue = 1, OutOfMemory = 2, InvalidConfiguration = 9, NoDevice = 100, NotSupported = 801 };

struct Function {
    const char* bundle;
    std::string name;
    std::map<std::string, const rig::Kernel*> by_arch;
};

struct Configuration {
    Dim3 grid, block;
    size_t shared;
    void* stream;
};

auto& functions = *new std::map<const void*, Function>;
std::mutex launch_lock;
std::string fault;
long launches;
thread_local Configuration configuration;
thread_local int last_error;
thread_local int current_device;

int fail(Error error) { return last_error = error; }

std::vector<std::string> split(const char* list)
{
    std::vector<std::string> items;
    std::istringstream stream(list ? list : "");
    for (std::string item; std::getline(stream, item, ',');) items.push_back(item);
    return items;
}

// HSA_OVERRIDE_GFX_VERSION=11.0.0 makes every GPU pass for a gfx1100.
std::string as_reported(const std::string& arch)
{
    const char* version = getenv("HSA_OVERRIDE_GFX_VERSION");
    unsigned major, minor, stepping;
    if (version && sscanf(version, "%u.%u.%u", &major, &minor, &stepping) == 3) {
        std::ostringstream name;
        name << "gfx" << major << std::hex << minor << stepping;
        return name.str();
    }
    return arch == "gfx942" || arch == "gfx90a" ? arch + ":sramecc+:xnack-" : arch;
}

std::vector<std::string> find_gpus()
{
    const auto present = split(getenv("DS_ROCM_RIG_GPUS"));
    const char* selection = getenv("HIP_VISIBLE_DEVICES") ?: getenv("CUDA_VISIBLE_DEVICES");
    std::vector<std::string> visible;
    if (!selection)
        for (const auto& arch : present) visible.push_back(as_reported(arch));
    for (const auto& item : split(selection)) {
        const size_t index = atoi(item.c_str());
        if (index >= present.size()) break;
        visible.push_back(as_reported(present[index]));
    }
    return visible;
}

const std::vector<std::string>& gpus()
{
    static const auto& found = *new std::vector(find_gpus());
    return found;
}

}  // namespace

void rig::record_fault(const std::string& why)
{
    fault = why;
    std::cerr << "rig: GPU fault: " << why << std::endl;
}

extern "C" {

long rig_launch_count() { return launches; }
int rig_gpu_count() { return gpus().size(); }
const char* rig_gpu_arch(int device) { return gpus().at(device).c_str(); }

const char* rig_take_fault()
{
    static std::string taken;
    if (fault.empty()) return nullptr;
    taken = std::exchange(fault, "");
    return taken.c_str();
}

void* __hipRegisterFatBinary(void** wrapper) { return wrapper[1]; }
void __hipUnregisterFatBinary(void*) {}
void __hipRegisterVar() {}
void __hipRegisterFunction(const char* bundle, const void* stub, char*, const char* name) { functions[stub] = {bundle, name}; }

int __hipPushCallConfiguration(Dim3 grid, Dim3 block, size_t shared, void* stream)
{
    configuration = {grid, block, shared, stream};
    return Success;
}

int __hipPopCallConfiguration(Dim3* grid, Dim3* block, size_t* shared, void** stream)
{
    *grid = configuration.grid;
    *block = configuration.block;
    *shared = configuration.shared;
    *stream = configuration.stream;
    return Success;
}

int hipLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared, void*)
{
    if (gpus().empty()) return fail(NoDevice);
    const uint64_t work_items = uint64_t(block.x) * block.y * block.z;
    if (!work_items || work_items > 1024 || !grid.x || !grid.y || !grid.z || uint64_t(grid.x) * block.x > UINT32_MAX)
        return fail(InvalidConfiguration);
    if (shared > 64 * 1024) return fail(InvalidValue);
    std::lock_guard guard(launch_lock);
    Function& function = functions.at(stub);
    const std::string& arch = gpus()[current_device];
    const rig::Kernel*& kernel = function.by_arch[arch];
    if (!kernel) kernel = rig::load_kernel(function.bundle, function.name, arch);
    if (!kernel) raise(SIGSEGV);  // as AMD's does
    if (work_items > kernel->launch_bound) return fail(InvalidConfiguration);
    launches++;
    rig::run_grid(*kernel, grid, block, arguments, shared);
    return Success;
}

// As many as an MI300X has, or a Radeon 7900 XTX.
int hipDeviceGetAttribute(int* value, int attribute, int device)
{
    constexpr int kMultiprocessorCount = 63;
    if (attribute != kMultiprocessorCount) return fail(NotSupported);
    *value = gpus().at(device)[3] == '9' ? 304 : 48;
    return Success;
}

int hipGetLastError() { return std::exchange(last_error, Success); }
int hipPeekAtLastError() { return last_error; }

const char* hipGetErrorString(int error)
{
    switch (error) {
        case Success: return "no error";
        case OutOfMemory: return "out of memory";
        case InvalidConfiguration: return "invalid configuration argument";
        case NoDevice: return "no ROCm-capable device is detected";
        default: return "invalid argument";
    }
}

int hipMalloc(void** address, size_t bytes)
{
    if (gpus().empty()) return fail(NoDevice);
    *address = rig::allocate(bytes);
    return *address ? Success : fail(OutOfMemory);
}

int hipHostMalloc(void** address, size_t bytes) { return hipMalloc(address, bytes); }
int hipFree(void* address) { return !address || rig::release(address) ? Success : fail(InvalidValue); }

int hipMemGetInfo(size_t* free, size_t* total)
{
    *free = *total = size_t(4) << 30;
    return Success;
}

int hipMemcpy(void* to, const void* from, size_t bytes)
{
    memmove(to, from, bytes);
    return Success;
}

int hipMemset(void* to, int value, size_t bytes)
{
    if (bytes && !rig::is_device_memory(to, bytes)) return fail(InvalidValue);
    memset(to, value, bytes);
    return Success;
}

int hipMemcpyAsync(void* to, const void* from, size_t bytes) { return hipMemcpy(to, from, bytes); }
int hipMemsetAsync(void* to, int value, size_t bytes) { return hipMemset(to, value, bytes); }

int hipGetDevice(int* device)
{
    *device = current_device;
    return gpus().empty() ? fail(NoDevice) : Success;
}

int hipGetDeviceCount(int* count)
{
    *count = gpus().size();
    return gpus().empty() ? fail(NoDevice) : Success;
}

int hipSetDevice(int device)
{
    if (size_t(device) >= gpus().size()) return fail(InvalidValue);
    current_device = device;
    return Success;
}

// Triton looks these up as it starts. Its kernels carry no IR, so they cannot run here.
int hipGetDeviceProperties() { return fail(NotSupported); }
int hipModuleLoadDataEx() { return fail(NotSupported); }
int hipModuleGetFunction() { return fail(NotSupported); }
int hipFuncGetAttribute() { return fail(NotSupported); }

int hipDeviceSynchronize() { return Success; }
int hipStreamSynchronize() { return Success; }
int hipStreamWaitEvent() { return Success; }
int hipEventCreate() { return Success; }
int hipEventDestroy() { return Success; }
int hipEventRecord() { return Success; }
int hipEventCreateWithFlags() { return Success; }
int hipEventQuery() { return Success; }
int hipEventSynchronize() { return Success; }
int hipStreamQuery() { return Success; }

int hipEventElapsedTime(float* milliseconds)
{
    *milliseconds = 0;
    return Success;
}
}
