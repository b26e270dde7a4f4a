#include "../common/cells.h"
#include "../common/numbers.h"
#include "elementwise.h"

namespace ds_rocm_compat::kernels {
namespace {

// The fewer the terms, the more rows a thread takes. They share its biases, and their loads are in flight together.
constexpr int mix_rows(int terms) { return 4 / terms; }

template <typename T, int V, int kTerms> __global__ __launch_bounds__(Cell::kThreads) void mix_runs(Mix m)
{
    constexpr int R = mix_rows(kTerms);
    const Cell cell(m.rows.width / V);
    if (cell.row >= (m.rows.count + R - 1) / R) return;
    const int column = cell.column * V, rows = min(m.rows.count - cell.row * R, int64_t(R));
    const int64_t index = cell.row * R * m.rows.width + column;
    Pack<T, V> terms[R][kTerms];
#pragma unroll
    for (int r = 0; r < R; r++) {
#pragma unroll
        for (int t = 0; t < kTerms; t++) terms[r][t] = load_or_zero<T, V>(r < rows ? m.terms[t].data : nullptr, index + r * m.rows.width);
    }
    float biases[V] = {};
#pragma unroll
    for (const void* bias : m.biases) {
        if (!bias) continue;
        const Pack<T, V> added = load_or_zero<T, V>(bias, column);
#pragma unroll
        for (int i = 0; i < V; i++) biases[i] += added[i] * m.bias_factor;
    }
#pragma unroll
    for (int r = 0; r < R; r++) {
        if (r == rows) break;
        float values[V];
#pragma unroll
        for (int i = 0; i < V; i++) values[i] = biases[i];
#pragma unroll
        for (int t = 0; t < kTerms; t++) {
            if (kTerms > 1 && m.terms[t].column_factors) {
                const Pack<T, V> factors = load_or_zero<T, V>(m.terms[t].column_factors, column);
#pragma unroll
                for (int i = 0; i < V; i++) values[i] += terms[r][t][i] * factors[i];
            } else {
#pragma unroll
                for (int i = 0; i < V; i++) values[i] += terms[r][t][i] * m.terms[t].factor;
            }
        }
        if (kTerms == 1 || V == 1) activate_all(m.activation, values);
        store(static_cast<T*>(m.output) + index + r * m.rows.width, values);
    }
}

template <typename T, int V, int kTerms> void launch_mix(const Mix& m, Stream stream)
{
    constexpr int R = mix_rows(kTerms);
    Cell::launch(mix_runs<T, V, kTerms>, (m.rows.count + R - 1) / R, m.rows.width / V, stream, m);
}

template <typename T, int V> __global__ __launch_bounds__(Cell::kThreads) void gate_runs(Gate g)
{
    const Cell cell(g.rows.width / V);
    if (cell.row >= g.rows.count) return;
    const int column = cell.column * V, first = g.alternates ? 2 * column : column, second = first + (g.alternates ? V : g.rows.width);
    const int64_t start = cell.row * g.rows.width;
    const Pack<T, V> given[] = {load_or_zero<T, V>(g.input, 2 * start + first), load_or_zero<T, V>(g.input, 2 * start + second)};
    const Pack<T, V> biases[] = {load_or_zero<T, V>(g.bias, first), load_or_zero<T, V>(g.bias, second)};
    float both[2 * V], gates[V];
#pragma unroll
    for (int i = 0; i < 2 * V; i++) both[i] = given[i / V][i % V] + biases[i / V][i % V];
    // Copies, since a choice between two places in an array would put it in scratch memory.
    const auto pick = [&](float alternating, float by_half) { return g.alternates ? alternating : by_half; };
#pragma unroll
    for (int i = 0; i < V; i++) gates[i] = pick(both[2 * i], both[V + i]);
    activate_all(g.activation, gates);
#pragma unroll
    for (int i = 0; i < V; i++) gates[i] *= pick(both[2 * i + 1], both[i]);
    store(static_cast<T*>(g.output) + start + column, gates);
}

}  // namespace

void launch(const Mix& m, Stream stream)
{
    dispatch_runs(m.rows.type, m.rows.width, [&](auto element, auto run) {
        using T = decltype(element);
        if constexpr (run == 1) launch_mix<T, 1, 3>(m, stream);
        else (m.terms[2].data ? launch_mix<T, run, 3> : m.terms[1].data ? launch_mix<T, run, 2> : launch_mix<T, run, 1>)(m, stream);
    });
}

void launch(const Gate& g, Stream stream)
{
    dispatch_runs(g.rows.type, g.rows.width, [&](auto element, auto run) {
        Cell::launch(gate_runs<decltype(element), run>, g.rows.count, g.rows.width / run, stream, g);
    });
}

}  // namespace ds_rocm_compat::kernels
