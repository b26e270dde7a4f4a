#include "numbers.h"
#include "rows.h"
#include "sums.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kMostOnRow = 768;  // threads. A bound that also keeps each to few registers
constexpr int kNormRuns = 4;  // of V elements, which a thread holds if the row is neither very narrow nor very wide

// A row's team is a power of two within one warp, or else a whole block, of any number of warps.
DS_INLINE float sum_over_row(float value, int team, float (&partial)[kMostOnRow / kWarp])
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
template <typename T, int V, int kRuns, bool kSums = true, bool kShifts = true>
__global__ __launch_bounds__(kMostOnRow) void norm_rows(RowNorm n, int team)
{
    __shared__ float partial[2][kMostOnRow / kWarp];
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
    // A thread that holds one run reads any others anew.
    const auto each = [&](auto visit) {
#pragma unroll
        for (int run = 0; run < kRuns; run++) visit(held[run], first + run * step, factors[run]);
#pragma unroll 1
        for (int column = first + step; kRuns == 1 && column < end; column += step) {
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

    // An early store frees registers. But it may overwrite an addend, which one that reads anew still needs.
    const auto store_sum = [&](const float (&values)[V], int column, Factors) {
        if (kSums && n.sum_output && column < end) store(static_cast<T*>(n.sum_output) + start + column, values);
    };
    if (kRuns > 1) each(store_sum);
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
        if (kRuns == 1) store_sum(values, column, f);
        if (column < end) store(static_cast<T*>(n.output) + start + column, normed);
    });
}

}  // namespace

void launch(const RowNorm& n, Stream stream)
{
    if (!n.rows.count) return;
    dispatch_runs(n.rows.type, n.rows.width, [&](auto element, auto run) {
        using T = decltype(element);
        const int runs = n.rows.width / run;
        auto kernel = norm_rows<T, run, 1>;
        int each = 1, team = 1;
        if constexpr (run > 1) {
            // In a narrower row, each load of a team would be a small part of a cache line.
            if (runs > 8 && runs <= kMostOnRow * kNormRuns) {
                const bool sums = n.residual || n.bias || n.sum_output;
                kernel = sums ? (n.shift ? norm_rows<T, run, kNormRuns> : norm_rows<T, run, kNormRuns, true, false>)
                              : (n.shift ? norm_rows<T, run, kNormRuns, false> : norm_rows<T, run, kNormRuns, false, false>);
                each = kNormRuns;
            }
        }
        while (team < kMostOnRow && team * each < runs) team += team < kWarp ? team : kWarp;
        const int threads = team > kWarp ? team : 4 * kWarp, rows_in_block = threads / team;
        platform::launch(kernel, dim3((n.rows.count + rows_in_block - 1) / rows_in_block), threads, 0, stream, n, team);
    });
}

}  // namespace ds_rocm_compat::kernels
