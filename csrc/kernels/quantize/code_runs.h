// Reads runs of V codes: 1, 4 or 8.
#pragma once

#include "quantize.h"
#include "../common/numbers.h"

namespace ds_rocm_compat::kernels {

// Adds their values, from the code `first` on, which all lie in `group`.
template <int V> DS_INLINE void add_decoded(const Codes& c, int64_t group, int64_t first, float (&values)[V])
{
    const float step = c.parameters[c.symmetric ? group : 2 * group], offset = c.symmetric ? 0 : c.parameters[2 * group + 1];
    if constexpr (V == 1) {
        values[0] += (c.bits == 8 ? c.data[first] : int8_t(c.data[first / 2] << first % 2 * 4) >> 4) * step + offset;
    } else if (c.bits == 8) {
        const auto run = *reinterpret_cast<const std::conditional_t<V == 8, uint64_t, uint32_t>*>(c.data + first);
#pragma unroll
        for (int i = 0; i < V; i++) values[i] += int8_t(run >> 8 * i) * step + offset;
    } else {
        const uint32_t run = *reinterpret_cast<const std::conditional_t<V == 8, uint32_t, uint16_t>*>(c.data + (first >> 1));
#pragma unroll
        for (int i = 0; i < V; i++) values[i] += (int32_t(run << (28 - 4 * (i ^ 1))) >> 28) * step + offset;
    }
}

}  // namespace ds_rocm_compat::kernels
