#include "../common/cells.h"
#include "moe.h"
#include "../gemv/by_columns.h"

namespace ds_rocm_compat::kernels {
namespace {

// Each expert's rows are cut into runs of kTexts. A block finds its run here, so the host need not know them.
template <typename T>
__global__ __launch_bounds__(by_columns::kBlock<kTexts>, 2) void product_experts(Product p, const int64_t* ends, int experts)
{
    int run = blockIdx.x, expert = 0, first = 0, end = 0;
    for (; expert < experts; expert++, first = end) {
        end = max(first, min(int(ends[expert]), p.batch));
        if (run * kTexts < end - first) break;
        run -= ceil_div(end - first, kTexts);
    }
    if (expert == experts) return;
    Matrix& matrix = p.linear.parts[0];
    matrix.weight = static_cast<const T*>(matrix.weight) + int64_t(expert) * p.linear.inputs * matrix.outputs;
    if (matrix.bias) matrix.bias = static_cast<const T*>(matrix.bias) + int64_t(expert) * matrix.outputs;
    p.batch = end;
    by_columns::sum_strip<T, T, kPerLoad<T>, kTexts, false>(p, first + run * kTexts);
}

__global__ __launch_bounds__(Cell::kThreads) void pick_sums(Product p, const void* sums, const int64_t* ends, int experts)
{
    const int outputs = p.linear.parts[0].outputs;
    const Cell cell(outputs);
    int expert = 0;  // the first whose rows end after this one
    for (int count = experts; count > 0; count /= 2)
        if (ends[expert + count / 2] <= cell.row) expert += count / 2 + 1, count -= 1;
    if (cell.row >= p.batch || expert == experts) return;
    if (p.linear.parts[0].bias) p.linear.parts[0].bias = static_cast<const uint16_t*>(p.linear.parts[0].bias) + int64_t(expert) * outputs;
    Output<>(p, true, cell.row, cell.column)
        .finish(p, {read(sums, p.linear.type, (int64_t(expert) * p.batch + cell.row) * outputs + cell.column)}, {0});
}

}  // namespace

void multiply_by_experts(const Product& p, const int64_t* ends, int experts, Stream stream)
{
    const int most_runs = (p.batch + (kTexts - 1) * (p.batch < experts ? p.batch : experts)) / kTexts;
    const dim3 grid(most_runs, ceil_div(p.linear.outputs(), by_columns::kNarrowStrip));
    dispatch_16(p.linear.type, [&](auto element) {
        platform::launch(product_experts<decltype(element)>, grid, by_columns::kBlock<kTexts>, 0, stream, p, ends, experts);
    });
}

void pick_by_experts(const Product& p, const void* sums, const int64_t* ends, int experts, Stream stream)
{
    Cell::launch(pick_sums, p.batch, p.linear.outputs(), stream, p, sums, ends, experts);
}

}  // namespace ds_rocm_compat::kernels
