// The engine's KV cache and attention.
#pragma once

#include "../attention.h"
#include "batch.h"

namespace ds_rocm_compat::ragged {

using kernels::Atom;
constexpr int64_t kAtomInts = sizeof(Atom) / sizeof(int);

inline int build_atoms(Tensor& atoms, Tensor& metadata, Tensor& pieces, Tensor& blocks, int queries_each, int block_size)
{
    const auto on_host = [](const Tensor& t, ScalarType dtype, int64_t count) {
        TORCH_CHECK(t.is_cpu() && t.is_contiguous() && t.scalar_type() == dtype && t.numel() >= count,
                    "build_atoms: expected a contiguous ", dtype, " tensor on the host, with at least ", count, " elements");
        return pointer<int>(t);
    };
    TORCH_CHECK(queries_each > 0 && block_size > 0, "build_atoms: the block sizes must be positive");
    const int64_t texts = on_host(metadata, at::kInt, 2)[1];
    const auto* piece = reinterpret_cast<kernels::Piece*>(on_host(pieces, at::kInt, 4 * texts));
    on_host(blocks, at::kLong, texts), on_host(atoms, at::kInt, 0);
    std::vector<Atom> made;
    for (int64_t i = 0; i < texts; i++) {
        for (int done = 0; done < piece[i].tokens; done += queries_each) {
            const int queries = std::min(queries_each, piece[i].tokens - done), position = piece[i].past_tokens + done,
                      keys = position + queries;
            made.push_back(
                {pointer<int*>(blocks)[i], piece[i].first_token + done, queries, kernels::ceil_div(keys, block_size), keys, position});
        }
    }
    TORCH_CHECK(int64_t(made.size()) * kAtomInts <= atoms.numel(), "build_atoms: the batch needs ", made.size(),
                " atoms, and there is room for ", atoms.numel() / kAtomInts, ". Raise max_ragged_sequence_count");
    std::copy(made.begin(), made.end(), pointer<Atom>(atoms));
    return made.size();
}

// `cache` is [blocks, block size, keys and values, heads, head size]. The queries are turned in place.
inline void store(const char* function, const Tensor& cache, const Tensor& q, const Tensor& k, const Tensor& v, const kernels::Turn& turn,
                  const Batch& batch)
{
    const Call call(function, q);
    call.require(cache.dim() == 5 && cache.numel() && cache.size(2) == 2 && cache.stride(4) == 1,
                 "the cache must be [blocks, block size, 2, heads, head size], not ", cache.sizes());
    const int tokens = q.size(0), heads = cache.size(3), size = cache.size(4);
    call.require(call.width() && call.width() % (heads * size) == 0, "queries of shape ", q.sizes(), " do not fit a cache of shape ",
                 cache.sizes());
    call.require(turn.size >= 0 && turn.size % 2 == 0 && turn.size <= size, "rotary_dim must be even and at most the head size, ", size);
    const auto by_token = [&](const Tensor& t, const char* name, int64_t width) {
        call.require(t.sizes() == at::IntArrayRef{tokens, width} && t.stride(1) == 1, name, " must be ", tokens, " contiguous rows of ",
                     width);
        return kernels::HeadArray{call.check(t, name).data_ptr(), 0, size, t.stride(0)};
    };
    const auto in_cache = [&](int part) {
        char* data = pointer<char>(call.check(cache, "the cache")) + part * cache.stride(2) * cache.element_size();
        return kernels::HeadArray{data, cache.stride(0), cache.stride(3), cache.stride(1)};
    };
    const kernels::HeadArray queries = by_token(q, "q", call.width());
    if (!tokens) return;
    kernels::place({call.type(),
                    {turn.size ? queries : kernels::HeadArray{}, by_token(k, "k", heads * size), by_token(v, "v", heads * size)},
                    {queries, in_cache(0), in_cache(1)},
                    int(call.width() / size),
                    heads,
                    size,
                    1,
                    tokens,
                    turn,
                    0,
                    nullptr,
                    batch.checked(call, tokens, cache.size(1))},
                   stream());
}

inline kernels::Turn turn_by(const Tensor& frequencies, const Tensor& q, float scale = 1)
{
    const Call call("inv_freq", frequencies);
    call.require(frequencies.dim() == 1 && frequencies.is_contiguous() && frequencies.device() == q.device(),
                 "it must be a contiguous vector, beside the queries");
    return {int(2 * frequencies.numel()), true, 0, array(frequencies), scale};
}

inline void kv_rotary_embeddings(Tensor& cache, Tensor& q, Tensor& k, Tensor& v, int rotary_size, float theta, Tensor& metadata,
                                 Tensor& pieces, Tensor& text_of_token, Tensor& blocks)
{
    store("kv_rotary_embeddings", cache, q, k, v, {rotary_size, true, theta}, {metadata, pieces, text_of_token, blocks});
}

inline void kv_trained_rotary_embeddings(Tensor& cache, Tensor& q, Tensor& k, Tensor& v, Tensor& frequencies, Tensor& metadata,
                                         Tensor& pieces, Tensor& text_of_token, Tensor& blocks)
{
    store("kv_trained_rotary_embeddings", cache, q, k, v, turn_by(frequencies, q), {metadata, pieces, text_of_token, blocks});
}

inline void linear_kv_copy(Tensor& cache, Tensor& q, Tensor& k, Tensor& v, Tensor& metadata, Tensor& pieces, Tensor& text_of_token,
                           Tensor& blocks)
{
    store("linear_kv_copy", cache, q, k, v, {}, {metadata, pieces, text_of_token, blocks});
}

// Keys and values are [blocks, block size, heads, head size].
class Paged {
public:
    Paged(const Tensor& out, const Tensor& q, const Tensor& k, const Tensor& v, float scale, int window)
        : call_("flash_attn_by_atoms", q), out_(out), q_(q), k_(k), v_(v), scale_(scale), window_(window)
    {
        require_16_bits(call_);
        call_.require(k.dim() == 4 && k.numel() && k.sizes() == v.sizes() && k.strides() == v.strides() && k.stride(3) == 1 &&
                          (k.size(2) == 1 || k.stride(2) == k.size(3)),
                      "k and v must both be [blocks, block size, heads, head size], with each token's heads contiguous");
        call_.require(q.dim() == 2 && q.sizes() == out.sizes() && q.stride(1) == 1 && out.stride(1) == 1 && call_.width() &&
                          call_.width() % (k.size(2) * k.size(3)) == 0,
                      "q of shape ", q.sizes(), " and out of shape ", out.sizes(), " do not fit keys of shape ", k.sizes());
        call_.check(out, "out"), call_.check(k, "k"), call_.check(v, "v");
    }

    // Atoms on the host spare a wait for the GPU, unless each has one query.
    void run(const Tensor& atoms, bool causal, int most_keys = -1) const
    {
        call_.require(atoms.scalar_type() == at::kInt && atoms.dim() == 2 && atoms.size(1) == kAtomInts && atoms.is_contiguous() &&
                          (atoms.is_cpu() || atoms.device() == q_.device()),
                      "atoms must be contiguous rows of 8 int32");
        if (atoms.is_cuda() && atoms.size(0) == q_.size(0) && suits_kernel()) return by_kernel(atoms, most_keys);
        const Tensor on_host = atoms.cpu();
        std::vector<Atom> single;
        for (const Atom *next = pointer<Atom>(on_host), *end = next + atoms.size(0); next < end;) {
            Atom run = *next++;
            for (; causal && next < end && continues(run, *next); next++) run.queries += next->queries, run.keys = next->keys;
            call_.require(run.first_query >= 0 && run.queries > 0 && run.first_query + run.queries <= q_.size(0) && run.queries <= run.keys,
                          "an atom lies outside the batch");
            if (run.queries > kMostQueriesByKernel || !suits_kernel()) by_torch(run, causal);
            else
                for (int i = 0; i < run.queries; i++)
                    single.push_back({run.blocks, run.first_query + i, 1, 0, causal ? run.keys - run.queries + i + 1 : run.keys});
        }
        if (single.empty()) return;
        const Tensor staged = at::empty({int64_t(single.size()), kAtomInts}, at::TensorOptions(at::kInt).pinned_memory(true));
        std::copy(single.begin(), single.end(), pointer<Atom>(staged));
        for (const Atom& atom : single) most_keys = std::max(most_keys, atom.keys);
        by_kernel(staged.to(q_.device(), at::kInt, true), most_keys);
    }

private:
    // Of one text. Up to here, reading its keys for each is quicker than the launches of torch's attention.
    static constexpr int kMostQueriesByKernel = 32;

    static bool continues(const Atom& run, const Atom& next)
    {
        return next.blocks == run.blocks && next.first_query == run.first_query + run.queries && next.keys == run.keys + next.queries;
    }

    bool suits_kernel() const
    {
        const int64_t slots = k_.size(1), elements = k_.size(3) | k_.stride(0) | k_.stride(1);
        return (slots & (slots - 1)) == 0 && k_.size(3) <= kernels::kLargestHead && elements % kernels::kHeadAlignment == 0 &&
               is_aligned(k_) && is_aligned(v_) && slots * k_.stride(1) <= INT32_MAX;
    }

    void by_kernel(const Tensor& atoms, int most_keys) const
    {
        const int size = k_.size(3), batch = atoms.size(0);
        if (!batch) return;
        const kernels::Heads heads{int(call_.width() / size), int(k_.size(2)), size, scale_};
        const Tensor workspace = kernels::most_splits(heads, batch) > 1 ? call_.floats(kernels::workspace_floats(heads, batch)) : Tensor();
        kernels::attend(kernels::PagedAttention{heads, call_.type(), pointer<Atom>(atoms), batch, most_keys, window_, q_.data_ptr(),
                                                k_.data_ptr(), v_.data_ptr(), out_.data_ptr(), q_.stride(0), out_.stride(0), k_.stride(0),
                                                int(k_.stride(1)), __builtin_ctzll(k_.size(1)), pointer<float>(workspace)},
                        stream());
    }

    void by_torch(const Atom& run, bool causal) const
    {
        const int64_t slots = k_.size(1), size = k_.size(3), past = run.keys - run.queries;
        const int64_t first_block = window_ ? std::max<int64_t>(past + 1 - window_, 0) / slots : 0, skipped = first_block * slots,
                      keys = run.keys - skipped;
        const Tensor blocks = at::for_blob(const_cast<int*>(run.blocks) + first_block, {(keys + slots - 1) / slots})
                                  .options(q_.options().dtype(at::kInt))
                                  .target_device(q_.device())
                                  .make_tensor();
        const auto gathered = [&](const Tensor& cache) {
            return cache.index_select(0, blocks).contiguous().as_strided({1, k_.size(2), keys, size},
                                                                         {keys * k_.size(2) * size, size, k_.size(2) * size, 1});
        };
        const auto by_head = [&](const Tensor& t) {
            return t.as_strided({1, call_.width() / size, run.queries, size}, {run.queries * t.stride(0), size, t.stride(0), 1},
                                t.storage_offset() + run.first_query * t.stride(0));
        };
        const Sight sight{window_ ? past + 1 - window_ - skipped : -run.queries, causal ? past - skipped : keys};
        by_head(out_).copy_(attend(by_head(q_), gathered(k_), gathered(v_), scale_, sight));
    }

    const Call call_;
    const Tensor out_, q_, k_, v_;
    const float scale_;
    const int window_;
};

inline void flash_attn_by_atoms(Tensor& out, Tensor& q, Tensor& k, Tensor& v, Tensor& atoms, float scale, bool causal)
{
    Paged(out, q, k, v, scale, 0).run(atoms, causal);
}

// A layer of our engine's attention in one call, with the settings that DeepSpeed's functions have no place for.
inline void store_and_attend(Tensor& out, Tensor& qkv, Tensor& cache, const std::optional<Tensor>& frequencies, float rotary_scale,
                             float scale, int window, Tensor& atoms, int most_keys, Tensor& metadata, Tensor& pieces, Tensor& text_of_token,
                             Tensor& blocks)
{
    const int64_t width = cache.size(3) * cache.size(4);
    const std::vector<Tensor> parts = qkv.split_with_sizes({qkv.size(1) - 2 * width, width, width}, 1);
    store("attention", cache, parts[0], parts[1], parts[2], frequencies ? turn_by(*frequencies, qkv, rotary_scale) : kernels::Turn{},
          {metadata, pieces, text_of_token, blocks});
    Paged(out, parts[0], cache.select(2, 0), cache.select(2, 1), scale, window).run(atoms, true, most_keys);
}

}  // namespace ds_rocm_compat::ragged
