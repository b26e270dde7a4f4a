// A block takes one sequence, and sorts nothing. Each thread lists those of its scores that may be among the top k, and
// every question about them is then one reduction over the lists.
#include "next_token.h"

#include "../common/cells.h"
#include "../common/numbers.h"
#include "../common/sums.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kThreads = 1024;
constexpr int V = kPerLoad<float>;
constexpr int kNoToken = INT32_MAX;

// Rows of scores are padded, so that all threads have as many.
constexpr int padded_size(int vocabulary) { return ceil_div(vocabulary, kThreads * V) * kThreads * V; }

struct alignas(8) Candidate {
    float score;
    int token;

    // As torch's stable sort leaves them.
    DS_INLINE bool is_above(const Candidate& other) const { return score > other.score || (score == other.score && token > other.token); }
};

DS_INLINE float score_of(const NextToken& n, int64_t row, int token)
{
    const Type type = n.logits.type;
    const float logit = read(n.logits.data, type, row * n.logit_stride + token);
    return n.soft_cap ? rounded(type, rounded(type, tanhf(rounded(type, logit / n.soft_cap))) * n.soft_cap) : logit;
}

__global__ __launch_bounds__(Cell::kThreads) void widen_scores(NextToken n)
{
    const int size = padded_size(n.vocabulary);
    const Cell cell(size);
    if (cell.row < n.batch)
        n.workspace[cell.row * size + cell.column] = cell.column < n.vocabulary ? score_of(n, cell.row, cell.column) : -INFINITY;
}

// The two processors that change only a few scores.
DS_INLINE void penalise_and_suppress(const NextToken& n, float* scores)
{
    const Processing& p = n.processing;
    const auto is_token = [&](int64_t token) { return token >= 0 && token < n.vocabulary; };
    if (p.penalty != 1) {
        const int first = p.first_penalised ? p.first_penalised[blockIdx.x] : 0;
        for (int i = first + threadIdx.x; i < n.length; i += kThreads) {
            const int64_t token = n.sequences[blockIdx.x * n.sequence_stride + i];
            if (!is_token(token)) continue;
            const float score = score_of(n, blockIdx.x, token);
            scores[token] = score < 0 ? score * p.penalty : score / p.penalty;
        }
        __syncthreads();
    }
    if (n.length >= p.shortest) return;
    for (int i = threadIdx.x; i < n.end_count; i += kThreads)
        if (is_token(n.end_tokens[i])) scores[n.end_tokens[i]] = -INFINITY;
    __syncthreads();
}

template <typename Visit> DS_INLINE void each_score(const float* scores, int vocabulary, Visit visit)
{
    constexpr int kAtOnce = 8;
    const int size = padded_size(vocabulary);
    for (int first = threadIdx.x * V; first < size; first += kAtOnce * kThreads * V) {
        Pack<float, V> packs[kAtOnce];
#pragma unroll
        for (int i = 0; i < kAtOnce; i++) packs[i].load(scores + min(first + i * kThreads * V, size - V));
#pragma unroll
        for (int i = 0; i < kAtOnce * V; i++)
            if (const int token = first + i / V * kThreads * V + i % V; token < vocabulary) visit(packs[i / V][i % V], token);
    }
}

struct Highest {
    float score = -INFINITY;
    int has_nan = 0;

    DS_INLINE void merge(const Highest& other) { score = fmaxf(score, other.score), has_nan |= other.has_nan; }
};

struct First {
    int token = kNoToken;

    DS_INLINE void merge(const First& other) { token = min(token, other.token); }
};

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
        sides = across_block<kThreads>(sides);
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

DS_INLINE int sample(const NextToken& n, const float* scores, float own_highest, float highest)
{
    const Processing& p = n.processing;
    const int size = padded_size(n.vocabulary);
    const bool has_top_k = p.top_k > 0 && p.top_k < n.vocabulary;
    // The kth of the threads' highest scores is a close bound on the kth of all.
    float bound = -INFINITY;
    if (has_top_k && p.top_k <= kThreads) bound = kth_highest(p.top_k, bound, highest, [&](auto visit) { visit(own_highest); });
    Candidate* list = reinterpret_cast<Candidate*>(n.workspace + int64_t(n.batch) * size) + int64_t(blockIdx.x) * size + threadIdx.x;
    int count = 0;
    if (own_highest >= bound)
        each_score(scores, n.vocabulary, [&](float score, int token) {
            if (score >= bound) list[count++ * kThreads] = {score, token};
        });
    const auto each = [&](auto visit) {
#pragma unroll 4
        for (int i = 0; i < count; i++) visit(list[i * kThreads]);
    };
    if (has_top_k) bound = kth_highest(p.top_k, bound, highest, [&](auto visit) { each([&](Candidate c) { visit(c.score); }); });

    // The winner has the highest weight over noise. If top-p drops it, it also drops all below it, and the best above it is next.
    const float* noise = n.noise + int64_t(blockIdx.x) * n.vocabulary;
    Candidate chosen{-INFINITY, -1};
    while (true) {
        Draw draw;
        each([&](Candidate c) {
            const float divisor = noise[c.token], weight = c.score < bound ? 0 : expf(c.score / p.temperature - highest / p.temperature);
            const bool is_above = c.is_above(chosen), may_win = is_above && weight > 0 && weight >= p.min_p;
            draw.merge({weight, is_above ? 0 : weight, may_win ? weight / divisor : -1, may_win ? c : Draw().winner});
        });
        draw = across_block<kThreads>(draw);
        if (draw.winner.token == kNoToken || draw.up_to > p.dropped_share * draw.total) return chosen.token;
        chosen = draw.winner;
        if (p.dropped_share == 0) return chosen.token;
    }
}

__global__ __launch_bounds__(kThreads) void choose_tokens(NextToken n)
{
    float* scores = n.workspace + int64_t(blockIdx.x) * padded_size(n.vocabulary);
    penalise_and_suppress(n, scores);
    Highest own;
    each_score(scores, n.vocabulary, [&](float score, int) { own.merge({score, score != score}); });
    const Highest highest = across_block<kThreads>(own);

    const bool is_invalid = n.noise && (highest.has_nan || !(fabsf(highest.score / n.processing.temperature) < INFINITY));
    int64_t token = 0;
    if (!n.noise) {  // as torch's argmax, to which NaN is the highest
        First first;
        if (highest.has_nan ? own.has_nan : own.score == highest.score)
            each_score(scores, n.vocabulary, [&](float score, int index) {
                if (highest.has_nan ? score != score : score == highest.score) first.merge({index});
            });
        token = across_block<kThreads>(first).token;
    } else if (!is_invalid) {
        token = sample(n, scores, own.score, highest.score);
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

// The scores, and for sampling as many candidates.
int64_t workspace_floats(const NextToken& n) { return int64_t(n.batch) * padded_size(n.vocabulary) * (n.noise ? 3 : 1); }

void choose(const NextToken& n)
{
    Cell::launch(widen_scores, n.batch, padded_size(n.vocabulary), n.stream, n);
    platform::launch(choose_tokens, dim3(n.batch), kThreads, 0, n.stream, n);
}

}  // namespace ds_rocm_compat::kernels
