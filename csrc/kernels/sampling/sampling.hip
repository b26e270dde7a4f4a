#include "sampling.h"

#include "../common/sums.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kThreads = kLargestTop;

__global__ __launch_bounds__(kThreads) void penalise_rows(Scores s, Penalty p)
{
    const float* __restrict__ in = s.given + int64_t(blockIdx.x) * s.vocabulary;
    float* __restrict__ out = s.out + int64_t(blockIdx.x) * s.vocabulary;
#pragma unroll 8
    for (int i = threadIdx.x; i < s.vocabulary; i += kThreads) out[i] = in[i] / p.temperature;
    __syncthreads();
    for (int i = threadIdx.x; i < p.length; i += kThreads) {
        const int64_t token = p.text[int64_t(blockIdx.x) * p.length + i];
        if (token < 0 || token >= s.vocabulary) continue;
        out[token] = (in[token] < 0 ? in[token] * p.penalty : in[token] / p.penalty) / p.temperature;
    }
}

// The lowest score that stays, and how many of the scores that equal it go all the same.
struct Limit {
    float score;
    int dropped;
};

// `ties` scores of the row equal the last of `top`, which may hold only some of them.
DS_INLINE Limit find_limit(const float* top, const Cut& cut, int ties)
{
    const auto weight = [&](int i) { return expf(top[i] - top[0]); };
    const auto how_many = [&](auto holds) {
        int count = 0;
        while (count < cut.count && holds(top[count])) count++;
        return count;
    };
    const int last = cut.count - 1, above = how_many([&](float score) { return score > top[last]; });
    float total = ties * weight(last);
    for (int i = above - 1; i >= 0; i--) total += weight(i);
    const float allowed = cut.share * total;
    float dropped = ties * weight(last);
    int kept = above;
    if (dropped <= allowed)
        while (kept > 0 && (dropped += weight(kept - 1)) <= allowed) kept--;
    else kept += ties - (allowed > 0 ? min(int(allowed / weight(last)), ties) : 0);
    kept = max(max(kept, min(cut.fewest, above + ties)), 1);
    const float lowest = top[min(kept - 1, last)];
    const int reach_it = lowest == top[last] ? above + ties : how_many([&](float score) { return score >= lowest; });
    return {lowest, reach_it - kept};
}

__global__ __launch_bounds__(kThreads) void keep_top_of_rows(Scores s, Cut cut)
{
    __shared__ float top[kLargestTop], partial[kThreads / kWarp][1];
    __shared__ int equal_in_part[kThreads];
    __shared__ Limit limit;
    const float* __restrict__ in = s.given + int64_t(blockIdx.x) * s.vocabulary;
    float* __restrict__ out = s.out + int64_t(blockIdx.x) * s.vocabulary;
    const float* given = cut.top + int64_t(blockIdx.x) * cut.count;
    if (threadIdx.x < cut.count) top[threadIdx.x] = given[threadIdx.x];
    float ties[1] = {};
#pragma unroll 8
    for (int i = threadIdx.x; i < s.vocabulary; i += kThreads) ties[0] += in[i] == given[cut.count - 1];
    block_sums(ties, partial);
    if (threadIdx.x == 0) limit = find_limit(top, cut, ties[0]);
    __syncthreads();
    const float lowest = limit.score;
#pragma unroll 8
    for (int i = threadIdx.x; i < s.vocabulary; i += kThreads) out[i] = in[i] < lowest ? -INFINITY : in[i];
    if (limit.dropped <= 0) return;

    // The cut runs through equal scores, as is common with 16-bit logits. Each thread takes a part of the row.
    const int length = ceil_div(s.vocabulary, kThreads), first = threadIdx.x * length, end = min(first + length, s.vocabulary);
    int equal = 0, earlier = 0;
    for (int i = first; i < end; i++) equal += in[i] == lowest;
    equal_in_part[threadIdx.x] = equal;
    __syncthreads();
    if (!equal) return;
    for (unsigned part = 0; part < threadIdx.x; part++) earlier += equal_in_part[part];
    for (int i = first; i < end && earlier < limit.dropped; i++)
        if (in[i] == lowest) out[i] = -INFINITY, earlier++;
}

}  // namespace

void penalise(const Scores& s, const Penalty& p) { platform::launch(penalise_rows, dim3(s.batch), kThreads, 0, s.stream, s, p); }

void keep_top(const Scores& s, const Cut& cut) { platform::launch(keep_top_of_rows, dim3(s.batch), kThreads, 0, s.stream, s, cut); }

}  // namespace ds_rocm_compat::kernels
