// Products with weights laid out [outputs, inputs], as torch.nn.Linear has them.
#include "product.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kThreads = 128;
constexpr int kRows = 4;  // of the weights, for each team: one load of the inputs serves them all
constexpr int kEnoughBlocks = 4096;

template <int R> constexpr int kDepth = R == 1 ? 2 : 1;  // loads in flight, for each row

// A team of warps takes kRows rows, V elements to a load, for R texts.
template <typename W, int V, int R> __global__ __launch_bounds__(kThreads) void product_rows(Product p, int team_size)
{
    constexpr int U = kDepth<R>;
    __shared__ float partial[kThreads / kWarp][R * kRows];
    const Linear& linear = p.linear;
    const int width = linear.inputs, member = threadIdx.x & (team_size - 1), stride = team_size * V;
    const int per_team = linear.gated ? kRows / 2 : kRows;
    const int first_output = (blockIdx.y * kThreads + threadIdx.x) / team_size * per_team;
    const W *rows[kRows], *gains = static_cast<const W*>(linear.norm.gain);
    const W* shifts = static_cast<const W*>(linear.norm.shift);
#pragma unroll
    for (int o = 0; o < kRows; o++) {
        const int output = min(first_output + (linear.gated ? o % (kRows / 2) : o), linear.outputs() - 1);
        const Place place = linear.gated ? Place{o / (kRows / 2), output} : place_of(linear, output);
        const void* matrix = place.pick(linear.parts[0].weight, linear.parts[1].weight, linear.parts[2].weight);
        rows[o] = static_cast<const W*>(matrix) + int64_t(place.row) * width;
    }

    Pack<W, V> weights[U][kRows], gain[U], shift[U] = {};
    const auto fetch = [&](int start) {
#pragma unroll
        for (int u = 0; u < U; u++) {
            const int k = min(start + u * stride, width - V);
#pragma unroll
            for (int o = 0; o < kRows; o++) weights[u][o].template load<R == 1>(rows[o] + k);
            if (gains) gain[u].load(gains + k);
            if (shifts) shift[u].load(shifts + k);
        }
    };
    int start = member * V;
    fetch(start);
    const int text = member / kRows, slot = member % kRows;
    const Output output(p, text < R && slot < per_team, blockIdx.x * R + text, first_output + slot);
    Inputs<R> inputs(p, blockIdx.x * R);
    inputs.template measure<kThreads>(linear);

    float sums[R * kRows] = {};
    while (true) {
#pragma unroll
        for (int u = 0; u < U; u++) {
            const int k = start + u * stride;
            Pack<float, V> given[R];
#pragma unroll
            for (int r = 0; r < R; r++) given[r].load(inputs.rows[r] + min(k, width - V));
            float x[R][V];
#pragma unroll
            for (int i = 0; i < R * V; i++) x[i / V][i % V] = given[i / V][i % V];
            if (gains) {
#pragma unroll
                for (int i = 0; i < R * V; i++)
                    x[i / V][i % V] = inputs.normalised(i / V, x[i / V][i % V], gain[u][i % V], shift[u][i % V]);
            }
#pragma unroll
            for (int i = 0; i < R * kRows; i++) {
                float sum = sums[i];
#pragma unroll
                for (int v = 0; v < V; v++) sum += weights[u][i % kRows][v] * x[i / kRows][v];
                if (k < width) sums[i] = sum;
            }
        }
        if ((start += U * stride) >= width) break;
        fetch(start);
    }

    const int warp = threadIdx.x / kWarp;
    warp_sums<1>(sums, partial[warp]);
    __syncthreads();
    if (!output.exists) return;
    float sum = 0, second_sum = 0;
    for (int i = warp; i < warp + team_size / kWarp; i++) sum += partial[i][member], second_sum += partial[i][member ^ kRows / 2];
    output.finish(p, sum, second_sum);
}

template <typename W, int V, int R> void launch(const Product& p, Stream stream)
{
    const int teams = ceil_div(p.linear.outputs(), p.linear.gated ? kRows / 2 : kRows), chunks = ceil_div(p.batch, R);
    // Small teams have less to sum up, but a small matrix needs large ones to keep the GPU busy.
    int team_size = kWarp;
    const auto blocks = [&] { return ceil_div(teams, kThreads / team_size); };
    while (team_size < kThreads && team_size * V * kDepth<R> < p.linear.inputs && blocks() * chunks * R < kEnoughBlocks) team_size *= 2;
    platform::launch(product_rows<W, V, R>, dim3(chunks, blocks()), kThreads, 0, stream, p, team_size);
}

}  // namespace

void multiply(const Product& p, Stream stream)
{
    if (p.linear.inputs_first) return multiply_inputs_first(p, stream);
    dispatch(p.linear.type, [&](auto weight) {
        using W = decltype(weight);
        if (!loads_are_aligned(p.linear, p.linear.inputs)) launch<W, 1, 1>(p, stream);
        else if (p.batch == 1) launch<W, kPerLoad<W>, 1>(p, stream);
        else launch<W, kPerLoad<W>, kTexts>(p, stream);
    });
}

}  // namespace ds_rocm_compat::kernels
