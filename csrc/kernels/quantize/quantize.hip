// A team takes a group. It reads the values once for their range, and again, from the caches, to round them.
#include "code_runs.h"
#include "../common/sums.h"

namespace ds_rocm_compat::kernels {
namespace {

template <int V> DS_INLINE void add_read(Array array, int64_t first, float (&values)[V])
{
    const auto add = [&](auto element) {
        const auto run = load_or_zero<decltype(element), V>(array.data, first);
#pragma unroll
        for (int i = 0; i < V; i++) values[i] += run[i];
    };
    if (array.type == Type::Float32) add(float());
    else if (array.type == Type::Float16) add(Float16());
    else add(BFloat16());
}

template <int V> DS_INLINE void write_run(Array array, int64_t first, const float (&values)[V])
{
    if (array.type == Type::Float32) store(static_cast<float*>(array.data) + first, values);
    else if (array.type == Type::Float16) store(static_cast<Float16*>(array.data) + first, values);
    else store(static_cast<BFloat16*>(array.data) + first, values);
}

struct Range {
    float lowest = INFINITY, highest = -INFINITY;

    template <int V> DS_INLINE void take(const float (&values)[V])
    {
#pragma unroll
        for (float value : values) lowest = fminf(lowest, value), highest = fmaxf(highest, value);
    }

    DS_INLINE void join(int team, bool symmetric)
    {
        __shared__ float partial[2][kLargestTeam / kWarp];
        const auto larger = [](float a, float b) { return fmaxf(a, b); };
        highest = across_team(symmetric ? fmaxf(highest, -lowest) : highest, team, partial[0], larger);
        lowest = symmetric ? -highest : -across_team(-lowest, team, partial[1], larger);
    }
};

// Element `i` of the output's `group` is read from `start + i` of the values.
template <int V> DS_INLINE void gather(const Encoding& e, int64_t group, int64_t start, int64_t i, float (&values)[V])
{
    const int64_t index = group * e.codes.group_size + i;
    if (e.values.data) add_read(e.values, start + i, values);
    if (e.error.data) add_read(e.error, index, values);
    if (!e.terms) return;
    const int64_t each = e.groups * e.codes.group_size, same_size = e.summed.group_size == e.codes.group_size;
    const int64_t from = same_size ? group : index / e.summed.group_size, groups_each = same_size ? e.groups : each / e.summed.group_size;
    for (int term = 0; term < e.terms; term++) add_decoded(e.summed, term * groups_each + from, term * each + index, values);
}

template <int V> __global__ __launch_bounds__(kLargestTeam) void encode_groups(const Encoding e, int team)
{
    const uint32_t group = team_index(team), each = e.groups / (e.stages * e.nodes * e.devices), place = group / each;
    const int64_t size = group < e.groups ? e.codes.group_size : 0, member = threadIdx.x & (team - 1);
    const int64_t start =
        (((place % e.nodes * e.devices + place / e.nodes % e.devices) * e.stages + place / e.nodes / e.devices) * each + group % each) *
        size;
    Range range;
    for (int64_t i = member * V; i < size; i += team * V) {
        float values[V] = {};
        gather(e, group, start, i, values);
        range.take(values);
    }
    range.join(team, e.codes.symmetric);
    const int limit = 1 << (e.codes.bits - 1);
    const float offset = (range.highest + range.lowest) / 2,
                step = range.highest == range.lowest ? 1 : (range.highest - range.lowest) / (2 * limit), per_step = 1 / step;
    if (size && member == 0) {
        e.codes.parameters[e.codes.symmetric ? group : 2 * group] = step;
        if (!e.codes.symmetric) e.codes.parameters[2 * group + 1] = offset;
    }
    // A thread takes whole bytes.
    const int runs = V == 1 && e.codes.bits == 4 ? 2 : 1;
    for (int64_t first = member * V * runs; first < size; first += team * V * runs) {
        uint64_t bytes = 0;
        uint32_t halves = 0;
        for (int run = 0; run < runs; run++) {
            float values[V] = {}, errors[V] = {};
            gather(e, group, start, first + run, values);
            if (e.error.data) add_read(e.error, group * size + first + run, errors);
#pragma unroll
            for (int i = 0; i < V; i++) {
                const float code = fminf(fmaxf(rintf((values[i] - offset) * per_step), -limit), limit - 1);
                errors[i] = errors[i] * e.beta + (values[i] - code * step - offset) * (1 - e.beta);
                bytes |= uint64_t(int(code) & 255) << 8 * i, halves |= uint32_t(int(code) & 15) << 4 * ((i + run) ^ 1);
            }
            if (e.error.data) write_run(e.error, group * size + first + run, errors);
        }
        int8_t* out = e.codes.data + (group * size + first) * e.codes.bits / 8;
        if (V == 1) *out = e.codes.bits == 8 ? bytes : halves;
        else if (e.codes.bits == 8) *reinterpret_cast<uint64_t*>(out) = bytes;
        else *reinterpret_cast<uint32_t*>(out) = halves;
    }
}

// From 0 to 1, by the finaliser of MurmurHash3.
DS_INLINE float noise(uint64_t seed, int64_t index)
{
    uint32_t x = (uint32_t(index) + uint32_t(seed)) * 0x9e3779b9 ^ uint32_t((seed >> 32) + (index >> 32));
    x = (x ^ x >> 16) * 0x85ebca6b, x = (x ^ x >> 13) * 0xc2b2ae35;
    return ((x ^ x >> 16) >> 8) * 0x1p-24f;
}

template <int V> __global__ __launch_bounds__(kLargestTeam) void round_groups(const Rounding r, int team)
{
    const int64_t group = team_index(team), end = group < r.groups ? (group + 1) * r.group_size : 0;
    const int64_t first = group * r.group_size + (threadIdx.x & (team - 1)) * V;
    Range range;
    for (int64_t index = first; index < end; index += team * V) {
        float values[V] = {};
        add_read(r.values, index, values);
        range.take(values);
    }
    range.join(team, r.symmetric);
    const float step = (range.highest - range.lowest + 1e-5f) / (1 << r.bits), per_step = 1 / step, zero = r.symmetric ? 0 : range.lowest;
    // Upstream's asymmetric rounding keeps one code more.
    const int least = r.symmetric ? -(1 << (r.bits - 1)) : 0, most = least + (1 << r.bits) - (r.symmetric || r.stochastic);
    for (int64_t index = first; index < end; index += team * V) {
        float values[V] = {};
        add_read(r.values, index, values);
#pragma unroll
        for (int i = 0; i < V; i++) {
            const float exact = (values[i] - zero) * per_step,
                        code = r.stochastic ? floorf(exact + noise(r.seed, index + i)) : rintf(exact);
            values[i] = (code < least ? least : code > most ? most : code) * step + zero;
        }
        write_run(r.values, index, values);
    }
}

Teams teams_for(int groups, int64_t runs) { return Teams(groups, runs < INT32_MAX ? runs : INT32_MAX, 2); }

}  // namespace

void launch(const Encoding& e, Stream stream)
{
    const int run = (e.codes.group_size | e.summed.group_size) % kRun ? 1 : kRun;
    const Teams teams = teams_for(e.groups, e.codes.group_size / run);
    platform::launch(run == 1 ? encode_groups<1> : encode_groups<kRun>, teams.blocks, teams.threads, 0, stream, e, teams.size);
}

void launch(const Rounding& r, Stream stream)
{
    const int run = r.group_size % kRun ? 1 : kRun;
    const Teams teams = teams_for(r.groups, r.group_size / run);
    platform::launch(run == 1 ? round_groups<1> : round_groups<kRun>, teams.blocks, teams.threads, 0, stream, r, teams.size);
}

}  // namespace ds_rocm_compat::kernels
