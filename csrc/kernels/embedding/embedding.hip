#include "embedding.h"

#include "../common/numbers.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kThreads = 256;

DS_INLINE void make_ready(SplitWorkspace* workspace)
{
    if (!workspace || blockIdx.x || blockIdx.y) return;
    for (unsigned i = threadIdx.x; i < SplitWorkspace::kMostBlocks; i += kThreads) workspace->arrivals[i] = 0;
}

// The host refuses an index that is out of bounds, but may learn of it only after this has run.
DS_INLINE int64_t within(int64_t index, int count) { return index < 0 ? 0 : index < count ? index : count - 1; }

__global__ __launch_bounds__(kThreads) void embed_tokens(Embedding e, float* to, int width, SplitWorkspace* workspace)
{
    make_ready(workspace);
    const int row = blockIdx.x, i = blockIdx.y * kThreads + threadIdx.x;
    if (i >= width) return;
    float value = rounded(e.type, e.scale * read(e.table, e.type, within(e.tokens[row], e.vocabulary) * width + i));
    if (e.position_table) {
        const int64_t position = within(e.positions[row] + e.position_offset, e.most_positions);
        value = rounded(e.type, value + read(e.position_table, e.type, position * width + i));
    }
    to[int64_t(row) * width + i] = value;
}

__global__ __launch_bounds__(kThreads) void widen_elements(Array from, float* to, int count, SplitWorkspace* workspace)
{
    make_ready(workspace);
    const int i = blockIdx.x * kThreads + threadIdx.x;
    if (i < count) to[i] = read(from.data, from.type, i);
}

}  // namespace

void embed(const Embedding& e, float* to, int batch, int width, SplitWorkspace* workspace, Stream stream)
{
    platform::launch(embed_tokens, dim3(batch, ceil_div(width, kThreads)), kThreads, 0, stream, e, to, width, workspace);
}

void widen(Array from, float* to, int count, SplitWorkspace* workspace, Stream stream)
{
    platform::launch(widen_elements, dim3(ceil_div(count, kThreads)), kThreads, 0, stream, from, to, count, workspace);
}

}  // namespace ds_rocm_compat::kernels
