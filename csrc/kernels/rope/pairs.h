// A head as pairs of elements, which rotary embedding turns together.
#pragma once

#include "../common/numbers.h"
#include "rope.h"

namespace ds_rocm_compat::kernels {

DS_INLINE void turn_pair(float cosine, float sine, float& a, float& b)
{
    const float turned = a * cosine - b * sine;
    b = b * cosine + a * sine, a = turned;
}

struct Pair {
    int first, second;
    bool turns;
    float cosine = 1, sine = 0;

    DS_INLINE Pair(const Turn& turn, int64_t position, int index) : first(2 * index), second(first + 1), turns(first < turn.size)
    {
        if (!turns) return;
        const int half = turn.size / 2;
        if (turn.by_half) first = index, second = index + half;
        const Array given = turn.frequencies;
        const float angle = position * (given.data ? read(given.data, given.type, index) : 1 / powf(turn.theta, float(index) / half));
        cosine = cosf(angle) * turn.scale, sine = sinf(angle) * turn.scale;
    }

    DS_INLINE void turn(float& a, float& b) const
    {
        if (turns) turn_pair(cosine, sine, a, b);
    }
};

}  // namespace ds_rocm_compat::kernels
