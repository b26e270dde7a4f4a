// The attention of DeepSpeed's layers, for one new token.
#include "flat_text.h"
#include "../rope/pairs.h"

namespace ds_rocm_compat::kernels {
namespace {

template <typename T> struct LayerText : attention::FlatText<LayerAttention, T, T> {
    struct Sight {
        T mask, alibi;
        bool exists;
    };
    static constexpr bool stores_token = true;
    const T *mask, *alibi;

    DS_INLINE LayerText(const LayerAttention& a, int index, int key_head, int head)
        : attention::FlatText<LayerAttention, T, T>(a, index, key_head, index, 0)
    {
        const auto row_of = [&](const Addend& x) { return static_cast<const T*>(x.data) + index * x.text_stride + head * x.head_stride; };
        mask = row_of(a.mask), alibi = row_of(a.alibi);
    }

    DS_INLINE Sight look(const LayerAttention& a, int slot) const
    {
        return {a.mask.data ? mask[slot * a.mask.key_stride] : T{}, a.alibi.data ? alibi[slot * a.alibi.key_stride] : T{}, true};
    }

    static DS_INLINE float logit(float score, Sight sight)
    {
        return sight.exists ? score + to_float(sight.alibi) + to_float(sight.mask) : -INFINITY;
    }

    template <typename Put> DS_INLINE void prepare(const LayerAttention& a, int which, bool is_query, bool is_key, Put put) const
    {
        const T* head = this->given(a, which);
        for (int i = threadIdx.x % kWarp; i < a.heads.size / 2; i += kWarp) {
            const Pair pair(a.turn, a.positions ? a.positions[this->index] : this->end, i);
            float first = to_float(head[pair.first]), second = to_float(head[pair.second]);
            if (is_query || is_key) pair.turn(first, second);
            put(pair.first, first), put(pair.second, second);
        }
    }

    static DS_INLINE void write(const LayerAttention& a, int index, int i, float value)
    {
        assign(static_cast<T*>(a.out)[LayerText::first_output(a, index) + i], value);
    }
};

}  // namespace

bool needs_workspace(const LayerAttention& a) { return attention::flat_plan(a).splits > 1; }

// Each head has blocks of its own, as it may have its own mask.
void attend(const LayerAttention& a, Stream stream)
{
    dispatch(a.cache.type, [&](auto element) { attention::launch<LayerText<decltype(element)>, 1>(a, attention::flat_plan(a), stream); });
}

}  // namespace ds_rocm_compat::kernels
