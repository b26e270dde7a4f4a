#include "pairs.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kPlacers = 256;

constexpr int heads_of(const Placement& p, int part) { return !p.from[part].data ? 0 : part ? p.key_heads : p.query_heads; }

// A block takes heads of one token, and works out its angles once. A thread takes two runs of V elements: V pairs.
template <typename T, int V> __global__ __launch_bounds__(kPlacers) void place_heads(Placement p)
{
    extern __shared__ float angles[];  // a cosine and a sine for each pair that turns
    const int text = blockIdx.x / p.tokens, token = blockIdx.x % p.tokens;
    int64_t position = p.positions ? p.positions[blockIdx.x] : p.first_position + token, block = text, slot = token;
    if (p.ragged.tokens) {
        if (token >= *p.ragged.tokens) return;
        const int owner = p.ragged.text_of_token[token];
        const int place = p.ragged.pieces[owner].past_tokens + token - p.ragged.pieces[owner].first_token;
        position = place, block = p.ragged.blocks[owner][place / p.ragged.block_size], slot = place % p.ragged.block_size;
    }
    const uint32_t in_head = ceil_div(p.head_size, 2 * V), unit = blockIdx.y * blockDim.x + threadIdx.x;
    const int index = unit % in_head * V, query = unit / in_head, key = query - heads_of(p, 0), value = key - heads_of(p, 1);
    const int head = key < 0 ? query : value < 0 ? key : value;
    const auto pick = [&](HeadArray queries, HeadArray keys, HeadArray values) { return key < 0 ? queries : value < 0 ? keys : values; };
    const HeadArray from = pick(p.from[0], p.from[1], p.from[2]), to = pick(p.to[0], p.to[1], p.to[2]);
    const bool exists = value < heads_of(p, 2), turns = value < 0 && 2 * index < p.turn.size, by_half = turns && p.turn.by_half;
    const int first = by_half ? index : 2 * index;
    const int second = min(first + (by_half ? p.turn.size / 2 : V), p.head_size - 1);  // an odd head's last pair has one element
    const int64_t start = text * from.text + token * from.token + head * from.head;
    const auto load = [&](int offset) { return load_or_zero<T, V>(exists ? from.data : nullptr, start + offset); };
    const Pack<T, V> given[] = {load(first), load(second)};

    for (int i = threadIdx.x; 2 * i < p.turn.size; i += blockDim.x) {
        const Pair pair(p.turn, position, i);
        angles[2 * i] = pair.cosine, angles[2 * i + 1] = pair.sine;
    }
    __syncthreads();
    if (!exists) return;

    float runs[2][V];
#pragma unroll
    for (int i = 0; i < 2 * V; i++) runs[i / V][i % V] = given[i / V][i % V];
    const auto turn = [&](int i, float& a, float& b) { turn_pair(angles[2 * (index + i)], angles[2 * (index + i) + 1], a, b); };
    if (by_half) {
#pragma unroll
        for (int i = 0; i < V; i++) turn(i, runs[0][i], runs[1][i]);
    } else if (turns) {
#pragma unroll
        for (int i = 0; i < V; i++) turn(i, runs[2 * i / V][2 * i % V], runs[(2 * i + 1) / V][(2 * i + 1) % V]);
    }
    T* target = static_cast<T*>(to.data) + (key < 0 ? text : block) * to.text + (key < 0 ? token : slot) * to.token + head * to.head;
    store(target + first, runs[0]), store(target + second, runs[1]);
}

// The longest run that divides every size, stride and address.
int64_t common_run(const Placement& p)
{
    int64_t bits = p.head_size % 2 ? 1 : p.head_size / 2 | p.turn.size / 2;
    for (int part = 0; part < 3; part++)
        for (const HeadArray& a : {p.from[part], p.to[part]})
            if (p.from[part].data) bits |= a.text | a.head | a.token | uintptr_t(a.data) / size_of(p.type);
    return bits & -bits;
}

}  // namespace

void place(const Placement& p, Stream stream)
{
    dispatch_runs(p.type, common_run(p), [&](auto element, auto run) {
        const int units = (heads_of(p, 0) + heads_of(p, 1) + heads_of(p, 2)) * ceil_div(p.head_size, 2 * run);
        if (!units) return;
        const int blocks = ceil_div(units, kPlacers), threads = ceil_div(units, blocks * platform::kWarp) * platform::kWarp;
        platform::launch(place_heads<decltype(element), run>, dim3(p.batch * p.tokens, blocks), threads, p.turn.size * sizeof(float),
                         stream, p);
    });
}

}  // namespace ds_rocm_compat::kernels
