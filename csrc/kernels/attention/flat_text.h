// One head of a text in a `Cache`, to which the attention kernel appends the new token.
#pragma once

#include "one_query.h"

namespace ds_rocm_compat::kernels::attention {

template <typename Given, typename T, typename Out> struct FlatText {
    using Call = Given;
    using Element = T;
    static constexpr bool kAppends = true;
    T *keys, *values;
    int index, first, end;  // the past tokens' slots

    DS_INLINE FlatText(const Call& a, int index, int key_head) : index(index), first(a.cache.first), end(a.cache.last)
    {
        const int64_t plane = (int64_t(index) * a.heads.keys + key_head) * a.cache.capacity * a.heads.padded_size();
        keys = static_cast<T*>(a.cache.keys) + plane, values = static_cast<T*>(a.cache.values) + plane;
    }

    DS_INLINE int64_t offset(const Call& a, int slot) const { return int64_t(slot) * a.heads.padded_size(); }

    DS_INLINE const Out* given(const Call& a, int head) const
    {
        return static_cast<const Out*>(a.qkv) + (int64_t(index) * (a.heads.queries + 2 * a.heads.keys) + head) * a.heads.size;
    }

    static DS_INLINE Out* output(const Call& a, int index)
    {
        return static_cast<Out*>(a.out) + int64_t(index) * a.heads.queries * a.heads.size;
    }
};

// The texts have one length, so blocks that the GPU cannot hold at once would only add their start and their merging.
template <typename Call> Plan flat_plan(const Call& a)
{
    static const int room = kBlocksAtOnce * platform::count_multiprocessors();
    const int blocks = a.batch * a.heads.keys * ceil_div(a.heads.queries / a.heads.keys, kGroup);
    return Plan(a.heads, a.batch, a.cache.last - a.cache.first, room / blocks);
}

}  // namespace ds_rocm_compat::kernels::attention
