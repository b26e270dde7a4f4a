#include "numbers.h"
#include "rows.h"
#include "sums.h"

namespace ds_rocm_compat::kernels {
namespace {

// Runs of V elements that a thread holds in registers. Of a longer row it reads the rest three times.
constexpr int kNormRuns = 4;

// Without `kSums` there is no residual and no bias, which saves a tenth of the time while the rows are in the cache.
template <typename T, int V, bool kSums> __global__ __launch_bounds__(kLargestTeam, 2) void norm_rows(RowNorm n, int team)
{
    __shared__ float partial[2][kLargestTeam / kWarp];
    const int64_t row = team_index(team), start = row * n.rows.width;
    const int first = (threadIdx.x & (team - 1)) * V, step = team * V, width = row < n.rows.count ? n.rows.width : 0;
    const auto load = [](const void* array, int64_t index) { return load_or_zero<T, V>(array, index); };
    const void *biases = kSums ? n.bias : nullptr, *residual_rows = kSums ? n.residual : nullptr;
    const auto add = [&](int column, Pack<T, V> input, Pack<T, V> residual, float (&values)[V]) {
        const Pack<T, V> bias = load(biases, column);
#pragma unroll
        for (int i = 0; i < V; i++) values[i] = kSums ? input[i] + bias[i] + residual[i] : input[i];
    };
    Pack<T, V> inputs[kNormRuns], residuals[kNormRuns];
    float held[kNormRuns][V];
#pragma unroll
    for (int run = 0, column = first; run < kNormRuns; run++, column += step)
        if (column < width) inputs[run] = load(n.input, start + column), residuals[run] = load(residual_rows, start + column);
#pragma unroll
    for (int run = 0, column = first; run < kNormRuns; run++, column += step)
        if (column < width) add(column, inputs[run], residuals[run], held[run]);
    const auto each = [&](auto visit) {
#pragma unroll
        for (int run = 0, column = first; run < kNormRuns; run++, column += step)
            if (column < width) visit(column, held[run]);
#pragma unroll 1
        for (int column = first + kNormRuns * step; column < width; column += step) {
            float values[V];
            add(column, load(n.input, start + column), load(residual_rows, start + column), values);
            visit(column, values);
        }
    };

    float mean = 0, squares = 0;
    if (n.shift) {
        each([&](int, float (&values)[V]) {
#pragma unroll
            for (float value : values) mean += value;
        });
        mean = team_sum(mean, team, partial[0]) / n.rows.width;
    }
    each([&](int, float (&values)[V]) {
#pragma unroll
        for (float value : values) squares += (value - mean) * (value - mean);
    });
    const float scale = rsqrtf(team_sum(squares, team, partial[1]) / n.rows.width + n.epsilon);
    each([&](int column, float (&values)[V]) {
        const Pack<T, V> gain = load(n.gain, column), shift = load(n.shift, column);
        if (kSums && n.sum_output) store(static_cast<T*>(n.sum_output) + start + column, values);
#pragma unroll
        for (int i = 0; i < V; i++) values[i] = (values[i] - mean) * scale * gain[i] + shift[i];
        store(static_cast<T*>(n.output) + start + column, values);
    });
}

}  // namespace

void launch(const RowNorm& n, Stream stream)
{
    if (!n.rows.count) return;
    dispatch_runs(n.rows.type, n.rows.width, [&](auto element, auto run) {
        const Teams teams(n.rows.count, n.rows.width / run, kNormRuns);
        using T = decltype(element);
        constexpr bool kIsRare = run == 1;
        const auto kernel = n.residual || n.bias || n.sum_output ? norm_rows<T, run, true> : norm_rows<T, run, kIsRare>;
        platform::launch(kernel, teams.blocks, teams.threads, 0, stream, n, teams.size);
    });
}

}  // namespace ds_rocm_compat::kernels
