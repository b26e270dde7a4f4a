// Runs a grid: one block at a time, one fiber per work-item, in waves of the arch's real width.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "runtime.h"

// Saves the callee-saved registers and the stack pointer, and resumes another fiber.
extern "C" __attribute__((visibility("hidden"))) void switch_fiber(void** save, void* resume);
asm(R"(
    .text
switch_fiber:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
)");

namespace rig {
namespace {

constexpr int kMaxBlock = 1024;
constexpr size_t kStack = 64 * 1024 + 64;  // the 64 spreads the stacks over the cache's sets

enum class State { Ready, AtExchange, AtBarrier, Done };
enum class Exchange { Permute, Ballot, FirstLane };

struct WorkItem {
    void* stack_pointer;
    Dim3 id;
    int lane;
    State state;
    // The wave-wide operation that it waits at. Sites are numbered in program order.
    int site;
    Exchange exchange;
    uint32_t source_lane, value;
    uint64_t result;
};

char* const stacks = static_cast<char*>(
    mmap(nullptr, kMaxBlock * kStack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
WorkItem items[kMaxBlock];
WorkItem* current;
void* scheduler_stack;
const Kernel* kernel;
void** kernel_arguments;
Dim3 block_id;
bool abandoned;
alignas(64) char implicit_arguments[256];  // where code object v5 finds the launch's sizes
alignas(64) char dispatch_packet[64];      // and where v4 does

void wait(State state)
{
    current->state = state;
    switch_fiber(&current->stack_pointer, scheduler_stack);
}

void fiber_main()
{
    kernel->entry(kernel_arguments);
    wait(State::Done);
}

uint64_t exchange(int site, Exchange kind, uint32_t source_lane, uint32_t value)
{
    current->site = site;
    current->exchange = kind;
    current->source_lane = source_lane;
    current->value = value;
    wait(State::AtExchange);
    return current->result;
}

// Serves the lanes at the earliest site: those that took a branch catch up with the rest.
bool complete_exchange(WorkItem* wave, int lanes)
{
    int site = INT32_MAX;
    for (int i = 0; i < lanes; i++)
        if (wave[i].state == State::AtExchange) site = std::min(site, wave[i].site);
    uint64_t active = 0, ballot = 0;
    for (int i = 0; i < lanes; i++) {
        if (wave[i].state != State::AtExchange || wave[i].site != site) continue;
        active |= 1ull << i;
        ballot |= uint64_t(wave[i].value & 1) << i;
    }
    for (int i = 0; i < lanes; i++) {
        if (!(active >> i & 1)) continue;
        WorkItem& item = wave[i];
        const int source = item.exchange == Exchange::FirstLane ? __builtin_ctzll(active) : item.source_lane;
        const uint32_t value = active >> source & 1 ? wave[source].value : 0;  // inactive lanes read as 0
        item.result = item.exchange == Exchange::Ballot ? ballot : value;
        item.state = State::Ready;
    }
    return active != 0;
}

// Returns once every lane is at a barrier or done.
void run_wave(WorkItem* wave, int lanes)
{
    do {
        for (current = wave; current < wave + lanes && !abandoned; current++)
            if (current->state == State::Ready) switch_fiber(&scheduler_stack, current->stack_pointer);
    } while (!abandoned && complete_exchange(wave, lanes));
}

void run_block(Dim3 block)
{
    const int count = block.x * block.y * block.z;
    for (int i = 0; i < count; i++) {
        void** frame = reinterpret_cast<void**>(stacks + (i + 1) * kStack) - 8;
        frame[6] = reinterpret_cast<void*>(fiber_main);  // where switch_fiber returns to
        const Dim3 id{i % block.x, i / block.x % block.y, i / block.x / block.y};
        items[i] = {frame, id, i % kernel->wave_size, State::Ready};
    }
    for (bool at_barrier = true; at_barrier && !abandoned;) {
        for (int first = 0; first < count; first += kernel->wave_size)
            run_wave(items + first, std::min(kernel->wave_size, count - first));
        at_barrier = false;
        for (int i = 0; i < count; i++) {
            if (items[i].state != State::AtBarrier) continue;
            items[i].state = State::Ready;
            at_barrier = true;
        }
    }
}

void describe_launch(Dim3 grid, Dim3 block)
{
    const uint16_t block_size[3] = {uint16_t(block.x), uint16_t(block.y), uint16_t(block.z)};
    const Dim3 total{grid.x * block.x, grid.y * block.y, grid.z * block.z};
    memcpy(implicit_arguments, &grid, sizeof grid);
    memcpy(implicit_arguments + 12, block_size, sizeof block_size);
    implicit_arguments[64] = 3;  // dimensions
    memcpy(dispatch_packet + 4, block_size, sizeof block_size);
    memcpy(dispatch_packet + 12, &total, sizeof total);
}

uint64_t lanes_below() { return (1ull << current->lane) - 1; }

}  // namespace

void run_grid(const Kernel& launched, Dim3 grid, Dim3 block, void** arguments, size_t dynamic_shared)
{
    kernel = &launched;
    kernel_arguments = arguments;
    abandoned = false;
    describe_launch(grid, block);
    // A GPU promises no order. With DS_ROCM_RIG_SHUFFLE=SEED, neither do we.
    static const char* const seed = getenv("DS_ROCM_RIG_SHUFFLE");
    static std::mt19937 random(seed ? atoi(seed) : 0);
    std::vector<uint64_t> order(uint64_t(grid.x) * grid.y * grid.z);
    std::iota(order.begin(), order.end(), 0);
    if (seed) std::shuffle(order.begin(), order.end(), random);
    for (auto index = order.begin(); index != order.end() && !abandoned; index++) {
        block_id = {uint32_t(*index % grid.x), uint32_t(*index / grid.x % grid.y), uint32_t(*index / grid.x / grid.y)};
        reset_shared_memory(launched, dynamic_shared);
        run_block(block);
    }
}

bool is_private_memory(const void* address)
{
    return size_t(static_cast<const char*>(address) - stacks) < kMaxBlock * kStack;
}

void abandon_kernel(const std::string& why)
{
    record_fault(why + " in " + kernel->name);
    abandoned = true;
    wait(State::Done);
    __builtin_unreachable();
}

// The llvm.amdgcn.* intrinsics that depend on the work-item.
extern "C" {
uint32_t rig_workitem_id_x() { return current->id.x; }
uint32_t rig_workitem_id_y() { return current->id.y; }
uint32_t rig_workitem_id_z() { return current->id.z; }
uint32_t rig_workgroup_id_x() { return block_id.x; }
uint32_t rig_workgroup_id_y() { return block_id.y; }
uint32_t rig_workgroup_id_z() { return block_id.z; }
void* rig_implicitarg_ptr() { return implicit_arguments; }
void* rig_dispatch_ptr() { return dispatch_packet; }
uint32_t rig_wavefrontsize() { return kernel->wave_size; }
uint32_t rig_mbcnt_lo(uint32_t mask, uint32_t base) { return base + __builtin_popcount(mask & lanes_below()); }
uint32_t rig_mbcnt_hi(uint32_t mask, uint32_t base) { return base + __builtin_popcount(mask & lanes_below() >> 32); }
void rig_s_barrier() { wait(State::AtBarrier); }
void rig_trap() { abandon_kernel("trap"); }
uint32_t rig_ds_bpermute(int site, uint32_t byte_address, uint32_t value)
{
    return exchange(site, Exchange::Permute, byte_address / 4 % kernel->wave_size, value);
}
uint64_t rig_ballot_i64(int site, uint32_t vote) { return exchange(site, Exchange::Ballot, 0, vote); }
uint32_t rig_ballot_i32(int site, uint32_t vote) { return exchange(site, Exchange::Ballot, 0, vote); }
uint64_t rig_exec_i64(int site) { return rig_ballot_i64(site, 1); }
uint32_t rig_exec_i32(int site) { return rig_ballot_i32(site, 1); }
uint32_t rig_readfirstlane(int site, uint32_t value) { return exchange(site, Exchange::FirstLane, 0, value); }
void rig_wave_barrier(int site) { exchange(site, Exchange::Ballot, 0, 0); }
}

}  // namespace rig
