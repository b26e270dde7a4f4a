#include "../common/numbers.h"
#include "elementwise.h"
#include "../common/sums.h"

namespace ds_rocm_compat::kernels {
namespace {

// Runs of V elements that a thread holds in registers. With the fewer, it reads any others of its row three times.
constexpr int kManyRuns = 4, kFewRuns = 2;

// A multiprocessor should hold two rows, or it would idle while one is summed.
constexpr int most_on_row(int runs, bool shifts) { return runs == kFewRuns ? 256 : shifts ? 384 : kLargestTeam; }

// A row's team is a power of two within one warp, or else a whole block, of any number of warps.
DS_INLINE float sum_over_row(float value, int team, float (&partial)[kLargestTeam / kWarp])
{
    if (team <= kWarp) return across_lanes(value, team, [](float a, float b) { return a + b; });
    value = warp_sum(value);
    if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = partial[0];
#pragma unroll 1
    for (int warp = 1; warp < team / kWarp; warp++) value += partial[warp];
    return value;
}

// While the rows are in the cache, the count of instructions sets the time. So `kSums` and `kShifts` compile out what a call lacks,
// and no load waits behind a branch: past the end of a row, or of the rows, a thread repeats the last run and drops its result.
template <typename T, int V, int kRuns, bool kSums, bool kShifts>
__global__ __launch_bounds__(most_on_row(kRuns, kShifts), 2) void norm_rows(RowNorm n, int team)
{
    __shared__ float partial[2][kLargestTeam / kWarp];
    const int width = n.rows.width, first = (team > kWarp ? threadIdx.x : threadIdx.x & (team - 1)) * V, step = team * V;
    const int64_t row = team > kWarp ? blockIdx.x : team_index(team), start = min(row, n.rows.count - 1) * width;
    const int end = row < n.rows.count ? width : 0;
    struct Addends {
        Pack<T, V> input, residual, bias;

        DS_INLINE float operator[](int i) const { return kSums ? input[i] + bias[i] + residual[i] : input[i]; }
    };
    struct Factors {
        Pack<T, V> gain, shift;
    };
    const auto addends_at = [&](int column) {
        Addends a{{}, load_or_zero<T, V>(n.residual, start + column), load_or_zero<T, V>(n.bias, column)};
        a.input.load(static_cast<const T*>(n.input) + start + column);
        return a;
    };
    const auto factors_at = [&](int column) {
        Factors f{{}, load_or_zero<T, V>(n.shift, column)};
        f.gain.load(static_cast<const T*>(n.gain) + column);
        return f;
    };

    Addends addends[kRuns];
    Factors factors[kRuns] = {};
    float held[kRuns][V];
#pragma unroll
    for (int run = 0; run < kRuns; run++) addends[run] = addends_at(min(first + run * step, width - V));
#pragma unroll
    for (int i = 0; i < kRuns * V; i++) held[i / V][i % V] = addends[i / V][i % V];
    const auto each = [&](auto visit) {
#pragma unroll
        for (int run = 0; run < kRuns; run++) visit(held[run], first + run * step, factors[run]);
#pragma unroll 1
        for (int column = first + kRuns * step; kRuns == kFewRuns && column < end; column += step) {
            const Addends more = addends_at(column);
            float values[V];
#pragma unroll
            for (int i = 0; i < V; i++) values[i] = more[i];
            visit(values, column, factors_at(column));
        }
    };
    const auto total_of = [&](auto term) {
        float total = 0;
        each([&](const float (&values)[V], int column, Factors) {
            float sum = 0;
#pragma unroll
            for (float value : values) sum += term(value);
            total += column < end ? sum : 0;
        });
        return total;
    };

    // An early store frees registers. But it may overwrite an addend, which a second reading would need.
    const auto store_sum = [&](const float (&values)[V], int column, Factors) {
        if (kSums && n.sum_output && column < end) store(static_cast<T*>(n.sum_output) + start + column, values);
    };
    if (kRuns == kManyRuns) each(store_sum);
    const float mean = kShifts && n.shift ? sum_over_row(total_of([](float x) { return x; }), team, partial[0]) / width : 0;
    const auto centred = [&](float x) { return kShifts ? x - mean : x; };
    const float squares = total_of([&](float x) { return centred(x) * centred(x); });
#pragma unroll
    for (int run = 0; run < kRuns; run++) factors[run] = factors_at(min(first + run * step, width - V));
    const float scale = rsqrtf(sum_over_row(squares, team, partial[1]) * platform::reciprocal(width) + n.epsilon);
    each([&](const float (&values)[V], int column, Factors f) {
        float normed[V];
#pragma unroll
        for (int i = 0; i < V; i++) normed[i] = centred(values[i]) * scale * f.gain[i] + (kShifts ? f.shift[i] : -0.0f);
        if (kRuns == kFewRuns) store_sum(values, column, f);
        if (column < end) store(static_cast<T*>(n.output) + start + column, normed);
    });
}

template <typename T, int V, int kRuns, bool kSums, bool kShifts> void launch_norm(const RowNorm& n, Stream stream)
{
    int team = 1;
    while (team < most_on_row(kRuns, kShifts) && team * kRuns * V < n.rows.width) team += team < kWarp ? team : kWarp;
    const int threads = team > kWarp ? team : 4 * kWarp, rows_in_block = threads / team;
    const dim3 grid((n.rows.count + rows_in_block - 1) / rows_in_block);
    platform::launch(norm_rows<T, V, kRuns, kSums, kShifts>, grid, threads, 0, stream, n, team);
}

template <typename T, int V, bool kSums> void launch_in_runs(const RowNorm& n, Stream stream)
{
    // With many runs each, the threads of a narrow row would together load only a small part of a cache line.
    const int runs = n.rows.width / V;
    if (runs <= 8 || runs > kManyRuns * most_on_row(kManyRuns, n.shift)) launch_norm<T, V, kFewRuns, kSums, true>(n, stream);
    else if (n.shift) launch_norm<T, V, kManyRuns, kSums, true>(n, stream);
    else launch_norm<T, V, kManyRuns, kSums, false>(n, stream);
}

}  // namespace

void launch(const RowNorm& n, Stream stream)
{
    if (!n.rows.count) return;
    dispatch_runs(n.rows.type, n.rows.width, [&](auto element, auto run) {
        using T = decltype(element);
        if constexpr (run == 1) launch_norm<T, 1, kFewRuns, true, true>(n, stream);
        else if (n.residual || n.bias || n.sum_output) launch_in_runs<T, run, true>(n, stream);
        else launch_in_runs<T, run, false>(n, stream);
    });
}

}  // namespace ds_rocm_compat::kernels
