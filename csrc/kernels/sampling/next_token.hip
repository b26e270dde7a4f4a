// Nothing is sorted. The first kernel works out the scores, and the highest of each bundle of them. In the second, a block takes
// one sequence. Its threads list the scores that may be among the top k, and each question about those is then one reduction.
#include "next_token.h"

#include "../common/numbers.h"
#include "../common/sums.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kLanes = 256, kMostThreads = 1024;
constexpr int kBundle = 32;  // scores, kLanes apart
constexpr int kSpan = kLanes * kBundle;
constexpr int kNoToken = INT32_MAX;

struct alignas(8) Candidate {
    float score;
    int token;

    // As torch's stable sort leaves them.
    DS_INLINE bool is_above(const Candidate& other) const { return score > other.score || (score == other.score && token > other.token); }
};

// A sequence's part of the workspace.
struct Row {
    int bundles;
    float *highests, *scores;
    Candidate* candidates;  // only for sampling

    DS_INLINE Row(const NextToken& n) : bundles(count_bundles(n))
    {
        highests = n.workspace + blockIdx.x * count_floats(n), scores = highests + bundles;
        candidates = reinterpret_cast<Candidate*>(scores + bundles * kBundle);
    }

    static constexpr int count_bundles(const NextToken& n) { return ceil_div(n.vocabulary, kSpan) * kLanes; }
    static constexpr int64_t count_floats(const NextToken& n)
    {
        const int64_t bundles = count_bundles(n), listed = ceil_div(bundles, kMostThreads) * kMostThreads;
        return bundles + bundles * kBundle + (n.noise ? 2 * listed * kBundle : 0);
    }

    // Visits the scores of this thread's bundles whose highest is `wanted`, and that are so themselves.
    template <typename Wanted, typename Visit> DS_INLINE void each(int vocabulary, Wanted wanted, Visit visit) const
    {
        for (int first = threadIdx.x; first < bundles; first += 32 * blockDim.x) {
            uint32_t hits = 0;  // so that a warp's threads read their first bundles together
#pragma unroll 8
            for (int i = 0; i < min(32, ceil_div(bundles - first, blockDim.x)); i++)
                hits |= uint32_t(wanted(highests[first + i * blockDim.x])) << i;
            for (; hits; hits &= hits - 1) {
                const int bundle = first + (__ffs(hits) - 1) * blockDim.x, token = bundle / kLanes * kSpan + bundle % kLanes;
                float values[kBundle];
#pragma unroll
                for (int i = 0; i < kBundle; i++) values[i] = scores[token + i * kLanes];
#pragma unroll
                for (int i = 0; i < kBundle; i++)
                    if (token + i * kLanes < vocabulary && wanted(values[i])) visit(values[i], token + i * kLanes);
            }
        }
    }
};

// NaN is the highest, as for torch's argmax.
struct Highest {
    float score = -INFINITY;

    DS_INLINE void merge(const Highest& other) { score = other.score > score || other.score != other.score ? other.score : score; }
};

struct First {
    int token = kNoToken;

    DS_INLINE void merge(const First& other) { token = min(token, other.token); }
};

// A block takes a span of one sequence's logits, and a thread a bundle.
template <typename T, bool kCaps> __global__ __launch_bounds__(kLanes) void score_logits(NextToken n)
{
    __shared__ uint32_t penalised[kLanes], suppressed[kLanes];  // a bit for each score
    const Processing& p = n.processing;
    const int span = blockIdx.y * kSpan, first = span + threadIdx.x;
    const auto logit_of = [&](int i) {
        return static_cast<const T*>(n.logits.data)[blockIdx.x * n.logit_stride + min(first + i * kLanes, n.vocabulary - 1)];
    };
    T logits[kBundle];
#pragma unroll
    for (int i = 0; i < kBundle; i++) logits[i] = logit_of(i);
    penalised[threadIdx.x] = suppressed[threadIdx.x] = 0;
    __syncthreads();
    const auto mark = [&](uint32_t* bits, const int64_t* tokens, int from, int end) {
#pragma unroll 8
        for (int i = from + threadIdx.x; i < end; i += kLanes)
            if (const uint64_t place = tokens[i] - span; place < unsigned(min(kSpan, n.vocabulary - span)))
                atomicOr(bits + place % kLanes, 1u << place / kLanes);
    };
    if (p.penalty != 1)
        mark(penalised, n.sequences + blockIdx.x * n.sequence_stride, p.first_penalised ? p.first_penalised[blockIdx.x] : 0, n.length);
    if (n.length < p.shortest) mark(suppressed, n.end_tokens, 0, n.end_count);
    __syncthreads();

    const Row row(n);
    const auto in_type = [](float value) {
        T element;
        return assign(element, value), to_float(element);
    };
    const auto score_of = [&](T logit) {
        return kCaps ? in_type(in_type(tanhf(in_type(to_float(logit) / n.soft_cap))) * n.soft_cap) : to_float(logit);
    };
    Highest highest;
    const auto put = [&](int i, float score) { row.scores[first + i * kLanes] = score, highest.merge({score}); };
    const uint32_t suppressions = suppressed[threadIdx.x], penalties = penalised[threadIdx.x] & ~suppressions;
#pragma unroll
    for (int i = 0; i < kBundle; i++)
        put(i, (penalties | suppressions) >> i & 1 || first + i * kLanes >= n.vocabulary ? -INFINITY : score_of(logits[i]));
    for (uint32_t rest = penalties; rest; rest &= rest - 1) {
        const float score = score_of(logit_of(__ffs(rest) - 1));
        put(__ffs(rest) - 1, score < 0 ? score * p.penalty : score / p.penalty);
    }
    row.highests[blockIdx.y * kLanes + threadIdx.x] = highest.score;
}

// The kth of the threads' highest scores, which is a close bound on the kth of all.
DS_INLINE float kth_of_threads(int k, float own)
{
    __shared__ float all[kMostThreads] __attribute__((aligned(16)));
    all[threadIdx.x] = own;
    __syncthreads();
    int reaching = 0;
#pragma unroll 16
    for (unsigned i = 0; i < blockDim.x; i++) reaching += all[i] >= own;
    return across_block(Highest{reaching >= k ? own : -INFINITY}).score;
}

// How some scores lie around a pivot.
struct Sides {
    int reaching = 0;
    float lowest_reaching = INFINITY, highest_below = -INFINITY;

    DS_INLINE void merge(const Sides& other)
    {
        reaching += other.reaching;
        lowest_reaching = fminf(lowest_reaching, other.lowest_reaching), highest_below = fmaxf(highest_below, other.highest_below);
    }
};

// Integers in the floats' order. It is its own inverse.
DS_INLINE int in_order(int bits) { return bits < 0 ? INT32_MIN - bits : bits; }

// Bisects between two bounds of it. `each` visits this thread's scores. With fewer than k in all, it is `low`.
template <typename Each> DS_INLINE float kth_highest(int k, float low, float high, Each each)
{
    while (low < high) {
        const int64_t ends = int64_t(in_order(__float_as_int(low))) + in_order(__float_as_int(high));
        const float pivot = __int_as_float(in_order((ends + 1) >> 1));
        Sides sides;
        each([&](float score) { sides.merge(score >= pivot ? Sides{1, score} : Sides{0, INFINITY, score}); });
        sides = across_block(sides);
        if (sides.reaching == k) return sides.lowest_reaching;
        if (sides.reaching > k) low = sides.lowest_reaching;
        else high = sides.highest_below;
    }
    return low;
}

// One pass for top-p: the weight of all candidates, and of those up to one, and the winner among those above it.
struct Draw {
    float total = 0, up_to = 0, ratio = -1;
    Candidate winner{-INFINITY, kNoToken};

    DS_INLINE void merge(const Draw& other)
    {
        total += other.total, up_to += other.up_to;
        if (other.ratio > ratio || (other.ratio == ratio && other.winner.token < winner.token)) ratio = other.ratio, winner = other.winner;
    }
};

DS_INLINE int sample(const NextToken& n, const Row& row, float own_highest, float highest)
{
    const Processing& p = n.processing;
    const bool has_top_k = p.top_k > 0 && p.top_k < n.vocabulary;
    float bound = has_top_k ? kth_of_threads(p.top_k, own_highest) : -INFINITY;
    Candidate* list = row.candidates + threadIdx.x;
    int count = 0;
    row.each(
        n.vocabulary, [&](float score) { return score >= bound; },
        [&](float score, int token) { list[count++ * blockDim.x] = {score, token}; });
    const auto each = [&](auto visit) {
#pragma unroll 4
        for (int i = 0; i < count; i++) visit(list[i * blockDim.x]);
    };
    if (has_top_k) bound = kth_highest(p.top_k, bound, highest, [&](auto visit) { each([&](Candidate c) { visit(c.score); }); });

    // The winner has the highest weight over noise. If top-p drops it, it also drops all below it, and the best above it is next.
    const float* noise = n.noise + int64_t(blockIdx.x) * n.vocabulary;
    const float coldness = 1 / p.temperature;
    Candidate chosen{-INFINITY, -1};
    while (true) {
        Draw draw;
        each([&](Candidate c) {
            const float divisor = noise[c.token], weight = c.score < bound ? 0 : __expf((c.score - highest) * coldness);
            const bool is_above = c.is_above(chosen), may_win = is_above && weight > 0 && weight >= p.min_p;
            draw.merge({weight,
                        is_above ? 0 : weight,
                        may_win ? weight * platform::reciprocal(divisor) : -1,
                        {c.score, may_win ? c.token : kNoToken}});
        });
        draw = across_block(draw);
        if (draw.winner.token == kNoToken || draw.up_to > p.dropped_share * draw.total) return chosen.token;
        chosen = draw.winner;
        if (p.dropped_share == 0) return chosen.token;
    }
}

__global__ __launch_bounds__(kMostThreads) void choose_tokens(NextToken n)
{
    const Row row(n);
    Highest own;
#pragma unroll 8
    for (int bundle = threadIdx.x; bundle < row.bundles; bundle += blockDim.x) own.merge({row.highests[bundle]});
    const float highest = across_block(own).score;

    const bool is_invalid = n.noise && !(fabsf(highest / n.processing.temperature) < INFINITY);
    int64_t token = 0;
    if (!n.noise) {
        First first;
        const auto is_highest = [&](float score) { return score == highest || score != score; };
        row.each(n.vocabulary, is_highest, [&](float, int index) { first.merge({index}); });
        token = across_block(first).token;
    } else if (!is_invalid) {
        token = sample(n, row, own.score, highest);
    }
    if (threadIdx.x) return;

    Progress progress = Progress(n.report[n.batch + blockIdx.x]);
    if (progress == Progress::Finished) token = n.padding;
    for (int i = 0; i < n.end_count; i++)
        if (token == n.end_tokens[i]) progress = Progress::Finished;
    n.sequences[blockIdx.x * n.sequence_stride + n.length] = n.report[blockIdx.x] = token;
    n.report[n.batch + blockIdx.x] = int(is_invalid ? Progress::NotANumber : progress);
}

}  // namespace

int64_t workspace_floats(const NextToken& n) { return n.batch * Row::count_floats(n); }

void choose(const NextToken& n)
{
    dispatch(n.logits.type, [&](auto logit) {
        using T = decltype(logit);
        platform::launch(n.soft_cap ? score_logits<T, true> : score_logits<T, false>, dim3(n.batch, ceil_div(n.vocabulary, kSpan)), kLanes,
                         0, n.stream, n);
    });
    // A small block has quicker reductions, and a large one walks long lists sooner.
    const int top_k = n.processing.top_k;
    const bool lists_few = !n.noise || n.vocabulary <= kSpan || (top_k > 0 && top_k <= kLanes / 2);
    platform::launch(choose_tokens, dim3(n.batch), lists_few ? kLanes : kMostThreads, 0, n.stream, n);
}

}  // namespace ds_rocm_compat::kernels
