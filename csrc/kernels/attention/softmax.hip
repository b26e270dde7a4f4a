#include "softmax.h"

#include "../common/numbers.h"
#include "../common/sums.h"

namespace ds_rocm_compat::kernels {
namespace {

// A thread's part of a row of scores: runs of V keys, a team apart.
template <typename T, int V> struct ScoreRow {
    T* scores;
    const T *mask, *alibi;
    int64_t mask_stride, alibi_stride;
    float scale;
    int keys, first_key, last_key;
    bool exists;

    DS_INLINE ScoreRow(const Softmax& s, int team)
        : mask_stride(s.mask.key_stride), alibi_stride(s.alibi.key_stride), scale(s.scale), keys(s.keys)
    {
        const uint32_t rows = uint32_t(s.batch) * s.heads * s.queries, wanted = team_index(team), row = min(wanted, rows - 1);
        const int query = row % s.queries, head = row / s.queries % s.heads, text = row / s.queries / s.heads;
        const auto row_of = [&](const Addend& a) {
            return a.data ? static_cast<const T*>(a.data) + text * a.text_stride + head * a.head_stride + query * a.query_stride : nullptr;
        };
        scores = static_cast<T*>(s.scores.data) + row * s.row_stride, mask = row_of(s.mask), alibi = row_of(s.alibi);
        exists = wanted < rows, first_key = max(s.first_key + query, 0), last_key = exists ? min(s.last_key + query, s.keys - 1) : -1;
    }

    template <bool kWithScores> DS_INLINE void logits(int key, float (&values)[V]) const
    {
        Pack<T, V> score = {}, masked = {}, sloped = {};
        if (key <= last_key && key + V > first_key) {
            if (kWithScores) score.load(scores + key);
            if (mask) masked.load(mask + key * mask_stride);
            if (alibi) sloped.load(alibi + key * alibi_stride);
        }
#pragma unroll
        for (int i = 0; i < V; i++)
            values[i] = key + i < first_key || key + i > last_key ? -INFINITY : score[i] * scale + sloped[i] + masked[i];
    }
};

// What a thread holds in registers. Of a longer row it reads the rest three times.
template <int V> constexpr int kRunsHeld = V == 1 ? 8 : 2;

template <typename T, int V> __global__ __launch_bounds__(kLargestTeam) void softmax_rows(Softmax s, int team)
{
    __shared__ float partial[2][kLargestTeam / kWarp];
    const ScoreRow<T, V> row(s, team);
    float held[kRunsHeld<V>][V], highest = -INFINITY, total = 0;
    const int first = (threadIdx.x & (team - 1)) * V, step = team * V;
#pragma unroll
    for (int run = 0; run < kRunsHeld<V>; run++) row.template logits<true>(first + run * step, held[run]);
    const auto each_of_the_rest = [&](auto visit) {
#pragma unroll 1
        for (int key = first + kRunsHeld<V> * step; key < row.keys; key += step) {
            float values[V];
            row.template logits<true>(key, values);
            visit(key, values);
        }
    };
    const auto each = [&](auto on_held, auto on_rest) {
#pragma unroll
        for (int run = 0; run < kRunsHeld<V>; run++) on_held(first + run * step, held[run]);
        each_of_the_rest(on_rest);
    };

    const auto find_highest = [&](int, float (&values)[V]) {
#pragma unroll
        for (float value : values) highest = fmaxf(highest, value);
    };
    each(find_highest, find_highest);
    highest = across_team(highest, team, partial[0], [](float a, float b) { return fmaxf(a, b); });
    // A padding row may see no key at all. It gets zeros: NaN would spread to the real rows.
    if (highest == -INFINITY) highest = 0;
    const auto weigh = [&](int, float (&values)[V]) {
#pragma unroll
        for (float& value : values) total += value = __expf(value - highest);
    };
    each(weigh, weigh);
    total = team_sum(total, team, partial[1]);
    const float share = total == 0 ? 0 : 1 / total;
    const auto put = [&](int key, float (&values)[V]) {
#pragma unroll
        for (float& value : values) value *= share;
        if (row.exists && key < row.keys) store(row.scores + key, values);
    };
    each(put, [&](int key, float (&values)[V]) { weigh(key, values), put(key, values); });
}

template <typename T> __global__ __launch_bounds__(kLargestTeam) void addend_rows(Softmax s, int team, float lowest)
{
    const ScoreRow<T, 1> row(s, team);
    for (int key = threadIdx.x & (team - 1); row.exists && key < row.keys; key += team) {
        float value[1];
        row.template logits<false>(key, value);
        assign(row.scores[key], key < row.first_key || key > row.last_key ? -INFINITY : fmaxf(value[0], lowest));
    }
}

// Whether runs of kRun keys can be loaded at once. The last may reach into the scores' padding, but no addend has any.
bool has_runs(const Softmax& s)
{
    uint64_t elements = s.row_stride, addresses = uintptr_t(s.scores.data);
    for (const Addend& a : {s.mask, s.alibi}) {
        if (!a.data) continue;
        elements |= s.keys | a.text_stride | a.head_stride | a.query_stride | (a.key_stride != 1), addresses |= uintptr_t(a.data);
    }
    return elements % kRun == 0 && addresses % sizeof(platform::Bytes16) == 0;
}

int64_t rows_of(const Softmax& s) { return int64_t(s.batch) * s.heads * s.queries; }

}  // namespace

void softmax(const Softmax& s, Stream stream)
{
    const bool in_runs = has_runs(s);
    const Teams teams(rows_of(s), ceil_div(s.keys, in_runs ? kRun : 1), in_runs ? kRunsHeld<kRun> : kRunsHeld<1>);
    dispatch(s.scores.type, [&](auto element) {
        using T = decltype(element);
        platform::launch(in_runs ? softmax_rows<T, kRun> : softmax_rows<T, 1>, teams.blocks, teams.threads, 0, stream, s, teams.size);
    });
}

void write_addends(const Softmax& s, Stream stream)
{
    const Teams teams(rows_of(s), s.keys, 8);
    // A mask stays finite, also when the library scales it, so that a padding row gets no NaN.
    const float lowest = s.scores.type == Type::Float16 ? -3e4f : -1e38f;
    dispatch(s.scores.type, [&](auto element) {
        platform::launch(addend_rows<decltype(element)>, teams.blocks, teams.threads, 0, stream, s, teams.size, lowest);
    });
}

}  // namespace ds_rocm_compat::kernels
