// What `generate` does to a token's scores before it samples. Each works on fp32 rows, [batch, vocabulary].
#pragma once

#include "../common/types.h"

namespace ds_rocm_compat::kernels {

struct Scores {
    const float* given;
    float* out;
    int batch, vocabulary;
    Stream stream;
};

// Lowers the score of each token that the text has had, and divides all by the temperature.
struct Penalty {
    const int64_t* text;  // [batch, length]
    int length;
    float penalty, temperature;
};
void penalise(const Scores& scores, const Penalty& penalty);

// Keeps the scores that reach the lowest of `top`. Of these it drops the least likely, the earlier of equal ones
// first, while they hold at most `share` of the probability and `fewest` remain. What is dropped becomes -infinity.
constexpr int kLargestTop = 1024;
struct Cut {
    const float* top;  // [batch, count]: the highest scores, in falling order
    int count;
    float share;
    int fewest;
};
void keep_top(const Scores& scores, const Cut& cut);

}  // namespace ds_rocm_compat::kernels
