// The engine's attention, whose keys and values lie in blocks.
#include "one_query.h"

namespace ds_rocm_compat::kernels {
namespace {

template <typename T> struct PagedText {
    using Call = PagedAttention;
    using Element = T;
    using Sight = bool;
    static constexpr bool kAppends = false, stores_token = false;
    T *keys, *values;
    const T* query;
    platform::InMemory<const int> blocks;
    int first, end;

    DS_INLINE PagedText(const Call& a, int index, int key_head, int)
    {
        const Atom& atom = a.atoms[index];
        keys = static_cast<T*>(const_cast<void*>(a.keys)) + key_head * a.heads.size;
        values = static_cast<T*>(const_cast<void*>(a.values)) + key_head * a.heads.size;
        query = static_cast<const T*>(a.queries) + atom.first_query * a.query_stride;
        blocks = platform::InMemory<const int>(atom.blocks), end = atom.keys, first = a.window ? max(end - a.window, 0) : 0;
    }

    DS_INLINE int64_t offset(const Call& a, int slot) const
    {
        return blocks[slot >> a.block_bits] * a.block_stride + (slot & ((1 << a.block_bits) - 1)) * a.slot_stride;
    }

    DS_INLINE Sight look(const Call&, int) const { return true; }
    static DS_INLINE float logit(float score, Sight sight) { return sight ? score : -INFINITY; }

    template <typename Put> DS_INLINE void prepare(const Call& a, int head, bool, bool, Put put) const
    {
        for (int i = threadIdx.x % kWarp; i < a.heads.size; i += kWarp) put(i, to_float(query[head * a.heads.size + i]));
    }

    static DS_INLINE void write(const Call& a, int index, int i, float value)
    {
        assign(static_cast<T*>(a.out)[a.atoms[index].first_query * a.out_stride + i], value);
    }
};

}  // namespace

void attend(const PagedAttention& a, Stream stream)
{
    using namespace attention;
    const Plan plan(a.heads, a.batch, a.window && a.most_keys > a.window ? a.window : a.most_keys);
    dispatch_16(a.type, [&](auto element) {
        using Text = PagedText<decltype(element)>;
        (plan.groups(a.heads, a.batch) ? launch<Text, kGroup> : launch<Text, 1>)(a, plan, stream);
    });
}

}  // namespace ds_rocm_compat::kernels
