// Preloaded, it sends each launch through AMD's HIP and ROCr down to the queue's packet, and checks that packet.
// The CPU runtime then does the arithmetic. ROCr loads this same library in place of its driver (HSA_MODEL_LIB).
#include <dlfcn.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <thread>
#include <vector>

namespace {

constexpr const char *kAmds = "libamdhip64.so.7", *kRigs = "libamdhip64.so";
enum PacketType { kNotWritten = 1, kDispatch = 2 };

struct Dim3 {
    uint32_t x, y, z;
};

// As ROCr describes it to a model. The first three are GPU addresses.
struct Queue {
    uint64_t ring, write_index, read_index, *doorbell;
    uint32_t bytes, type;
};

// hsa_kernel_dispatch_packet_t
struct Packet {
    uint16_t header, setup, block[3], reserved;
    uint32_t grid[3], scratch_bytes, shared_bytes;
    uint64_t kernel, arguments, also_reserved, signal;
};

char* gpu_memory;
auto& queues = *new std::vector<Queue*>;  // never freed, as their thread outlives main
auto& queues_lock = *new std::mutex;
Packet last_dispatch;
std::atomic<long> dispatches;
void* rigs_module;

template <typename T> volatile T& on_gpu(uint64_t address) { return *reinterpret_cast<volatile T*>(gpu_memory + address); }

// Completes every packet that has been written.
void drain(Queue& queue)
{
    for (uint64_t index; (index = on_gpu<uint64_t>(queue.read_index)) < on_gpu<uint64_t>(queue.write_index);) {
        const uint64_t packet = queue.ring + index * sizeof(Packet) % queue.bytes;
        const int type = on_gpu<uint8_t>(packet);
        if (type == kNotWritten) return;
        if (type == kDispatch) memcpy(&last_dispatch, gpu_memory + packet, sizeof(Packet)), dispatches++;
        const uint64_t signal = on_gpu<uint64_t>(packet + offsetof(Packet, signal));
        on_gpu<uint16_t>(packet) = kNotWritten;
        on_gpu<uint64_t>(queue.read_index) = index + 1;
        if (signal) __atomic_fetch_sub(&on_gpu<int64_t>(signal + 8), 1, __ATOMIC_SEQ_CST);
    }
}

void* create_model()
{
    std::thread([] {
        for (;; usleep(200)) {
            std::lock_guard guard(queues_lock);
            for (Queue* queue : queues) drain(*queue);
        }
    }).detach();
    return &queues;
}

void nothing() {}
void set_aperture(void*, char* base) { gpu_memory = base; }

Queue* add_queue(void*, Queue* description)
{
    std::lock_guard guard(queues_lock);
    return queues.emplace_back(new Queue(*description));
}

void drop_queue(void*, Queue* queue)
{
    std::lock_guard guard(queues_lock);
    std::erase(queues, queue);
}

template <typename Result = int, typename... Arguments> Result call(const char* library, const char* name, Arguments... arguments)
{
    return reinterpret_cast<Result (*)(Arguments...)>(dlsym(dlopen(library, RTLD_LAZY), name))(arguments...);
}

bool describes(const Packet& packet, Dim3 grid, Dim3 block, size_t shared_bytes)
{
    const uint32_t static_shared_bytes = on_gpu<uint32_t>(packet.kernel);  // a kernel's descriptor starts with it
    return packet.block[0] == block.x && packet.block[1] == block.y && packet.grid[0] == grid.x * block.x &&
           packet.grid[1] == grid.y * block.y && packet.grid[2] == grid.z * block.z &&
           packet.shared_bytes == static_shared_bytes + shared_bytes;
}

}  // namespace

extern "C" {

const void* get_hsakmt_model_functions()
{
    static const struct {
        uint32_t major, minor;
        void* functions[10];
    } model = {0, 4, {(void*)create_model, (void*)nothing, (void*)set_aperture, (void*)nothing, (void*)nothing, (void*)nothing,
                      (void*)nothing, (void*)add_queue, (void*)nothing, (void*)drop_queue}};
    return &model;
}

long witness_dispatches() { return dispatches; }

void* __hipRegisterFatBinary(void* wrapper)
{
    rigs_module = call<void*>(kRigs, __func__, wrapper);
    return call<void*>(kAmds, __func__, wrapper);
}

void __hipRegisterFunction(void* module, void* stub, char* symbol, char* name, unsigned limit, void* a, void* b, void* c, void* d, void* e)
{
    call(kRigs, __func__, rigs_module, stub, symbol, name);
    call(kAmds, __func__, module, stub, symbol, name, limit, a, b, c, d, e);
}

int hipLaunchKernel(const void* stub, Dim3 grid, Dim3 block, void** arguments, size_t shared_bytes, void* stream)
{
    const long before = dispatches;
    int amds = call(kAmds, __func__, stub, grid, block, arguments, shared_bytes, nullptr);
    if (!amds) amds = call(kAmds, "hipStreamSynchronize", nullptr);
    const int rigs = call(kRigs, __func__, stub, grid, block, arguments, shared_bytes, stream);
    const bool was_sent = dispatches == before + 1 && describes(last_dispatch, grid, block, shared_bytes);
    if (!amds != !rigs || (!amds && !was_sent)) {
        fprintf(stderr, "witness: AMD's runtime says %d and the rig's %d; the packet is %s\n", amds, rigs, was_sent ? "right" : "wrong");
        abort();
    }
    return rigs;
}
}
