#include "pairs.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kPlacers = 256, kHeadsEach = 8;

// A block takes some heads of one token. A thread keeps to one pair of elements, so it works out one angle.
template <typename T> __global__ __launch_bounds__(kPlacers) void place_heads(Placement p, int lanes)
{
    const int text = blockIdx.x / p.tokens, token = blockIdx.x % p.tokens, teams = kPlacers / lanes;
    int64_t position = p.positions ? p.positions[blockIdx.x] : p.first_position + token, block = text, slot = token;
    if (p.ragged.tokens) {
        if (token >= *p.ragged.tokens) return;
        const int owner = p.ragged.text_of_token[token];
        const int place = p.ragged.pieces[owner].past_tokens + token - p.ragged.pieces[owner].first_token;
        position = place, block = p.ragged.blocks[owner][place / p.ragged.block_size], slot = place % p.ragged.block_size;
    }
    for (int index = threadIdx.x % lanes; 2 * index < p.head_size; index += lanes) {
        const Pair pair(p.turn, position, index);
        const int second = min(pair.second, p.head_size - 1);  // the last pair of an odd head has one element
#pragma unroll
        for (int part = 0; part < 3; part++) {
            const HeadArray from = p.from[part], to = p.to[part];
            const int heads = !from.data ? 0
                              : part     ? p.key_heads
                                         : p.query_heads,
                      first_head = blockIdx.y * teams * kHeadsEach + threadIdx.x / lanes;
            const T* source = static_cast<const T*>(from.data) + text * from.text + token * from.token;
            T* target = static_cast<T*>(to.data) + (part ? block : text) * to.text + (part ? slot : token) * to.token;
            T a[kHeadsEach] = {}, b[kHeadsEach] = {};
#pragma unroll
            for (int i = 0, head = first_head; i < kHeadsEach; i++, head += teams)
                if (head < heads) a[i] = source[head * from.head + pair.first], b[i] = source[head * from.head + second];
#pragma unroll
            for (int i = 0, head = first_head; i < kHeadsEach; i++, head += teams) {
                if (head >= heads) continue;
                float x = to_float(a[i]), y = to_float(b[i]);
                if (part < 2) pair.turn(x, y);
                assign(target[head * to.head + pair.first], x), assign(target[head * to.head + second], y);
            }
        }
    }
}

}  // namespace

void place(const Placement& p, Stream stream)
{
    int lanes = 1;
    while (lanes < kPlacers && 2 * lanes < p.head_size) lanes *= 2;
    const dim3 grid(p.batch * p.tokens, ceil_div(p.from[0].data ? p.query_heads : p.key_heads, kPlacers / lanes * kHeadsEach));
    dispatch(p.type, [&](auto element) { platform::launch(place_heads<decltype(element)>, grid, kPlacers, 0, stream, p, lanes); });
}

}  // namespace ds_rocm_compat::kernels
