// Device and shared memory, and the checks that retarget.py puts before every load and store.
#include <dlfcn.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <vector>

#include "runtime.h"

namespace rig {
namespace {

constexpr int kPoison = 0xff;        // NaN in every float type, so that unwritten output shows
constexpr size_t kGuardZone = 4096;  // keeps an overrun from landing in a neighbour

struct Range {
    uintptr_t begin = 0, end = 0;
    bool holds(const void* address, size_t bytes) const
    {
        const auto first = reinterpret_cast<uintptr_t>(address);
        return first >= begin && first + bytes <= end;
    }
};

std::mutex allocations_lock;
auto& allocations = *new std::map<uintptr_t, Range>;  // outlives the static destructors that free
Range recent[8];                                      // spares most look-ups
unsigned next_recent;

const Kernel* running;
std::vector<std::vector<bool>> shared_written;

void check_shared(size_t position, size_t bytes, bool is_store)
{
    auto& written = shared_written[position / kSharedSlot];
    const long offset = long(position % kSharedSlot) - long(kSharedOffset);
    if (offset < 0 || offset + bytes > written.size())
        abandon_kernel(std::string(is_store ? "write" : "read") + " out of bounds of shared memory");
    for (size_t i = offset; i < offset + bytes; i++) {
        if (is_store) written[i] = true;
        if (!written[i]) abandon_kernel("read of uninitialised shared memory");
    }
}

void check(const void* address, size_t bytes, bool is_store)
{
    const size_t position = static_cast<const char*>(address) - running->shared_slots;
    if (position < running->shared_count * kSharedSlot) return check_shared(position, bytes, is_store);
    if (bytes == 0 || is_private_memory(address) || is_device_memory(address, bytes)) return;
    Dl_info variable, code;  // the kernel's own tables lie in its shared object
    dladdr(reinterpret_cast<void*>(running->entry), &code);
    if (dladdr(address, &variable) && variable.dli_fbase == code.dli_fbase) return;
    abandon_kernel(std::string(is_store ? "write" : "read") + " out of bounds of device memory");
}

}  // namespace

void* allocate(size_t bytes)
{
    void* address;
    if (posix_memalign(&address, 256, bytes + kGuardZone)) return nullptr;
    memset(address, kPoison, bytes);
    const auto begin = reinterpret_cast<uintptr_t>(address);
    std::lock_guard guard(allocations_lock);
    allocations[begin] = {begin, begin + bytes};
    return address;
}

bool release(void* address)
{
    std::lock_guard guard(allocations_lock);
    if (!allocations.erase(reinterpret_cast<uintptr_t>(address))) return false;
    for (Range& range : recent) range = {};
    free(address);
    return true;
}

bool is_device_memory(const void* address, size_t bytes)
{
    for (const Range& range : recent)
        if (range.holds(address, bytes)) return true;
    std::lock_guard guard(allocations_lock);
    auto found = allocations.upper_bound(reinterpret_cast<uintptr_t>(address));
    if (found == allocations.begin() || !(--found)->second.holds(address, bytes)) return false;
    recent[next_recent++ % std::size(recent)] = found->second;
    return true;
}

void reset_shared_memory(const Kernel& kernel, size_t dynamic_shared)
{
    running = &kernel;
    shared_written.resize(kernel.shared_count);
    for (int i = 0; i < kernel.shared_count; i++)
        shared_written[i].assign(kernel.shared_sizes[i] ? kernel.shared_sizes[i] : dynamic_shared, false);
}

}  // namespace rig

extern "C" void rig_check_load(const void* address, uint64_t bytes) { rig::check(address, bytes, false); }
extern "C" void rig_check_store(const void* address, uint64_t bytes) { rig::check(address, bytes, true); }
