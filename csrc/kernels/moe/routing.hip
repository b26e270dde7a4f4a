#include "moe.h"
#include "../common/numbers.h"
#include "../common/sums.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kMovers = 256;

// A warp takes a token. Experts are ordered by falling logit, then by rising index, and each round finds the next.
__global__ __launch_bounds__(kWarp) void choose(Routing r, Array logits, const int* real_tokens)
{
    const int64_t token = blockIdx.x, first = token * r.choices;
    if (token >= *real_tokens) {
        for (int i = threadIdx.x; i < r.choices; i += kWarp) r.chosen[first + i] = r.offsets[first + i] = kUnassigned;
        return;
    }
    const auto logit = [&](int expert) { return read(logits.data, logits.type, token * r.experts + expert); };
    const auto precedes = [](float a, int a_index, float b, int b_index) { return a > b || (a == b && a_index < b_index); };
    float last = INFINITY, highest = 0, total = 0;
    for (int choice = 0, last_index = -1; choice < r.choices; choice++) {
        float best = -INFINITY;
        int best_index = r.experts;
        for (int expert = threadIdx.x; expert < r.experts; expert += kWarp) {
            const float value = fmaxf(logit(expert), -INFINITY);  // NaN too must get an expert that exists
            if (precedes(last, last_index, value, expert) && precedes(value, expert, best, best_index)) best = value, best_index = expert;
        }
        for (int distance = 1; distance < kWarp; distance *= 2) {
            const float other = shuffle_xor(best, distance);
            const int other_index = shuffle_xor(best_index, distance);
            if (precedes(other, other_index, best, best_index)) best = other, best_index = other_index;
        }
        last = best, last_index = best_index;
        if (choice == 0) {
            highest = best;
            for (int expert = threadIdx.x; expert < r.experts; expert += kWarp) total += __expf(logit(expert) - highest);
            total = warp_sum(total);
        }
        if (threadIdx.x) continue;
        r.scores[first + choice] = __expf(best - highest) / total;
        r.chosen[first + choice] = best_index;
        r.offsets[first + choice] = atomicAdd(r.counts + best_index, 1);
    }
}

// A block takes one choice of one token.
__global__ __launch_bounds__(kMovers) void scatter_rows(Routing r, const platform::Bytes16* by_token, platform::Bytes16* by_slot, int loads)
{
    for (int expert = threadIdx.x; blockIdx.x == 0 && expert < r.experts; expert += kMovers) {
        int64_t end = 0;
        for (int i = 0; i <= expert; i++) end += r.counts[i];
        r.ends[expert] = end;
    }
    const int expert = r.chosen[blockIdx.x];
    float earlier = 0;
    for (int i = threadIdx.x % kWarp; i < expert; i += kWarp) earlier += r.counts[i];
    const int slot = expert == kUnassigned ? kUnassigned : int(warp_sum(earlier)) + r.offsets[blockIdx.x];
    if (threadIdx.x == 0) r.slots[blockIdx.x] = slot;
    for (int i = threadIdx.x; slot != kUnassigned && i < loads; i += kMovers)
        by_slot[int64_t(slot) * loads + i] = by_token[int64_t(blockIdx.x / r.choices) * loads + i];
}

template <typename T>
__global__ __launch_bounds__(kMovers) void gather_rows(Routing r, const T* by_slot, T* by_token, int width, int normalises)
{
    for (int expert = threadIdx.x; blockIdx.x + blockIdx.y == 0 && expert < r.experts; expert += kMovers) r.counts[expert] = 0;
    const int column = (blockIdx.y * kMovers + threadIdx.x) * kRun;
    if (column >= width) return;
    float sums[kRun] = {}, total = 0;
    bool is_padding = true;
    for (int i = blockIdx.x * r.choices; i < int(blockIdx.x + 1) * r.choices; i++) {
        if (r.slots[i] == kUnassigned) continue;
        Pack<T, kRun> row;
        row.load(by_slot + int64_t(r.slots[i]) * width + column);
        total += r.scores[i], is_padding = false;
#pragma unroll
        for (int n = 0; n < kRun; n++) sums[n] += row[n] * r.scores[i];
    }
    const float share = normalises && total > 0 ? 1 / total : 1;
#pragma unroll
    for (float& sum : sums) sum *= share;
    if (!is_padding) store(by_token + int64_t(blockIdx.x) * width + column, sums);
}

}  // namespace

void choose_experts(const Routing& r, Array logits, const int* real_tokens, Stream stream)
{
    platform::launch(choose, dim3(r.tokens), kWarp, 0, stream, r, logits, real_tokens);
}

void scatter(const Routing& r, const void* by_token, void* by_slot, int width, Stream stream)
{
    using platform::Bytes16;
    platform::launch(scatter_rows, dim3(r.tokens * r.choices), kMovers, 0, stream, r, static_cast<const Bytes16*>(by_token),
                     static_cast<Bytes16*>(by_slot), width / kRun);
}

void gather(const Routing& r, const void* by_slot, Array by_token, int width, bool normalises, Stream stream)
{
    dispatch_16(by_token.type, [&](auto element) {
        using T = decltype(element);
        platform::launch(gather_rows<T>, dim3(r.tokens, ceil_div(width, kMovers * kRun)), kMovers, 0, stream, r,
                         static_cast<const T*>(by_slot), static_cast<T*>(by_token.data), width, int(normalises));
    });
}

}  // namespace ds_rocm_compat::kernels
