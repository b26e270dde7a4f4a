// The keys and values of past tokens. Upstream keeps them in a workspace sized once, for the first
// batch and 1024 tokens. Here each layer owns a tensor that grows, so nothing can overrun, and
// the keys and values handed to Python stay valid for as long as it holds them.
#pragma once

#include <map>

#include "../../kernels/rope/rope.h"
#include "../call.h"

namespace ds_rocm_compat::inference {

// Of [..., batch, heads, tokens, head size], from this many elements on.
inline kernels::HeadArray head_array(const Tensor& t, int64_t offset = 0)
{
    return {pointer<char>(t) + offset * t.element_size(), t.stride(-4), t.stride(-3), t.stride(-2)};
}

struct LayerCache {
    Tensor store;  // [keys and values, batch, key heads, capacity, head size]
    int64_t length = 0;
    bool released = false;

    kernels::HeadArray part(int index, int64_t slot = 0) const
    {
        return head_array(store, index * store.stride(0) + slot * store.stride(3));
    }

    Tensor view(int index) const
    {
        return view_of(store, {store.size(1), store.size(2), length, store.size(4)}, store.strides().slice(1), index * store.stride(0));
    }

    Tensor keys() const { return view(0); }
    Tensor values() const { return view(1); }

    void reserve(const Call& call, int64_t batch, int64_t heads, int64_t head_size, int64_t more)
    {
        call.require(!released, "the KV cache went with release_workspace(); start again from a prompt");
        if (length) {
            call.require(store.size(1) == batch && store.size(2) == heads && store.size(4) == head_size, "the KV cache holds a batch of ",
                         store.size(1), " with ", store.size(2), " heads of ", store.size(4), ", not a batch of ", batch, " with ", heads,
                         " of ", head_size);
            call.check(store, "the KV cache");
            if (length + more <= store.size(3)) return;
        }
        const int64_t needed = length + more;
        const Tensor larger = call.empty({2, batch, heads, needed + std::max<int64_t>(needed / 4, 128), head_size});
        if (length) larger.narrow(3, 0, length).copy_(store.narrow(3, 0, length));
        store = larger;
    }
};

// Never destroyed: at exit, the GPU may be gone first.
inline auto& layer_caches = *new std::map<unsigned, LayerCache>;

inline void reset_cache() { layer_caches.clear(); }

inline void release_workspace()
{
    for (auto& [layer, cache] : layer_caches) cache = {.released = true};
}

// Memory is taken as it is needed, so these two have nothing to do.
inline bool retake_workspace() { return true; }
inline void allocate_workspace(ScalarType, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, bool, unsigned, unsigned, unsigned)
{
}

// A model's keys and values are its caller's. `layer_caches` serves only those who call the op themselves.
// `may_append`: these are views that we returned, and nobody else will write after their end.
inline LayerCache borrowed(const Tensor& keys, const Tensor& values, bool may_append)
{
    const Call call("past_key_values", keys);
    call.require(keys.dim() == 4 && keys.sizes() == values.sizes(), "keys and values must be [batch, heads, tokens, head size]");
    const int64_t batch = keys.size(0), heads = keys.size(1), size = keys.size(3), plane = keys.stride(1);
    LayerCache cache;
    if (may_append)
        cache.store = keys.as_strided({2, batch, heads, plane / size, size}, {batch * heads * plane, heads * plane, plane, size, 1});
    else cache.reserve(call, batch, heads, size, keys.size(2));
    cache.length = keys.size(2);
    if (!may_append) cache.keys().copy_(keys), cache.values().copy_(values);
    return cache;
}

inline std::vector<Tensor> repeat_kv_cache(ScalarType dtype, unsigned batch, unsigned repeats)
{
    std::vector<Tensor> repeated;
    for (auto& [layer, cache] : layer_caches) {
        if (!cache.length) continue;
        const Call call("repeat_kv_cache", cache.store, dtype);
        call.require(repeats > 0 && batch > 0 && batch <= cache.store.size(1), "cannot repeat ", batch, " of ", cache.store.size(1),
                     " samples ", repeats, " times");
        cache.store = call.check(cache.store, "the KV cache").narrow(1, 0, batch).repeat_interleave(repeats, 1).contiguous();
        repeated.insert(repeated.end(), {cache.keys(), cache.values()});
    }
    if (repeated.empty()) throw std::runtime_error("repeat_kv_cache: there is no prompt in the KV cache");
    return repeated;
}

}  // namespace ds_rocm_compat::inference
