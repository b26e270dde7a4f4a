// One head of a text in a `Cache`, to which the attention kernel appends the new token.
#pragma once

#include "one_query.h"

namespace ds_rocm_compat::kernels::attention {

template <typename Given, typename T, typename Input> struct FlatText {
    using Call = Given;
    using Element = T;
    static constexpr bool kAppends = true;
    T *keys, *values;
    int index, first, end;  // the past tokens' slots

    // `earlier` new tokens of the sequence come before this one.
    DS_INLINE FlatText(const Call& a, int index, int key_head, int sequence, int earlier)
        : index(index), first(a.cache.first), end(a.cache.last + earlier)
    {
        const int64_t plane = (int64_t(sequence) * a.heads.keys + key_head) * a.cache.capacity * a.heads.padded_size();
        keys = static_cast<T*>(a.cache.keys) + plane, values = static_cast<T*>(a.cache.values) + plane;
    }

    DS_INLINE int64_t offset(const Call& a, int slot) const { return int64_t(slot) * a.heads.padded_size(); }

    DS_INLINE const Input* given(const Call& a, int head) const
    {
        return static_cast<const Input*>(a.qkv) + (int64_t(index) * (a.heads.queries + 2 * a.heads.keys) + head) * a.heads.size;
    }

    static DS_INLINE int64_t first_output(const Call& a, int index) { return int64_t(index) * a.heads.queries * a.heads.size; }
};

// The texts have one length, so blocks that the GPU cannot hold at once would only add their start and their merging.
template <typename Call> Plan flat_plan(const Call& a, int tokens = 1)
{
    static const int room = kBlocksAtOnce * platform::count_multiprocessors();
    const int blocks = a.batch * a.heads.keys * ceil_div(a.heads.queries / a.heads.keys, kGroup);
    return Plan(a.heads, a.batch, a.cache.last + tokens - 1 - a.cache.first, room / blocks);
}

}  // namespace ds_rocm_compat::kernels::attention
