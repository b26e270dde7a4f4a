// What the parts of the CPU runtime share. It stands in for libamdhip64 (docs/testing.md).
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace rig {

struct Dim3 {
    uint32_t x, y, z;
};

// A __shared__ variable. retarget.py gives each its own slot, with room for an overrun to land in.
constexpr size_t kSharedSlot = 256 * 1024;
constexpr size_t kSharedOffset = 64 * 1024;

// One kernel, retargeted to x86.
struct Kernel {
    std::string name;
    void (*entry)(void** arguments);
    int wave_size;
    uint32_t launch_bound;  // threads in a block
    int shared_count;
    const uint64_t* shared_sizes;  // 0: sized by the launch
    char* shared_slots;
};

// loader.cpp. `bundle` is a clang offload bundle; null if it has no code for `arch`.
const Kernel* load_kernel(const char* bundle, const std::string& name, const std::string& arch);

// scheduler.cpp
void run_grid(const Kernel& kernel, Dim3 grid, Dim3 block, void** arguments, size_t dynamic_shared);
bool is_private_memory(const void* address);
[[noreturn]] void abandon_kernel(const std::string& why);

// memory.cpp
void* allocate(size_t bytes);
bool release(void* address);
bool is_device_memory(const void* address, size_t bytes);
void reset_shared_memory(const Kernel& kernel, size_t dynamic_shared);

// hip_api.cpp. As on a GPU, a fault surfaces later: at the next torch operation on the device.
void record_fault(const std::string& why);

}  // namespace rig

extern "C" {
const char* rig_take_fault();  // null if there is none
int rig_gpu_count();
const char* rig_gpu_arch(int device);
}
