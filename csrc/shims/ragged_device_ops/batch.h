// The checks that the functions of ragged_device_ops share. What a tensor holds is on the GPU, and has to be trusted.
#pragma once

#include "../../kernels/attention/attention.h"
#include "../call.h"

namespace ds_rocm_compat::ragged {

static_assert(sizeof(InflightSeqDescriptor) == sizeof(kernels::Piece) && offsetof(InflightSeqDescriptor, n_tokens) == 4 &&
                  offsetof(InflightSeqDescriptor, seen_tokens) == 8 && offsetof(RaggedBatchDescriptor, n_tokens) == 0,
              "the ragged batch has a layout that ds-rocm-compat does not know");

// Of a contiguous tensor that has at least `count` elements.
template <typename T> T* elements(const Call& call, const Tensor& tensor, const char* name, int64_t count)
{
    call.check(tensor, name, c10::CppTypeToScalarType<T>::value);
    call.require(tensor.is_contiguous() && tensor.numel() >= count, name, " must be contiguous, with at least ", count, " elements");
    return pointer<T>(tensor);
}

struct Batch {
    Tensor &metadata, &pieces, &text_of_token, &blocks;

    kernels::Ragged checked(const Call& call, int64_t tokens, int block_size) const
    {
        return {elements<int>(call, metadata, "batch_metadata", 2), elements<int>(call, text_of_token, "tokens_to_seq", tokens),
                reinterpret_cast<kernels::Piece*>(elements<int>(call, pieces, "seq_metadata", 4)),
                reinterpret_cast<int**>(elements<int64_t>(call, blocks, "kv_ptrs", 1)), block_size};
    }
};

inline void require_16_bits(const Call& call) { call.require(call.options().dtype() != at::kFloat, "it serves float16 and bfloat16"); }

// A matrix whose rows are whole vectors.
inline Tensor rows(const Call& call, const Tensor& tensor, const char* name, int64_t count, int64_t width)
{
    call.require(width * tensor.element_size() % kVectorBytes == 0, "rows must be a multiple of 16 bytes long, and have ", width,
                 " elements");
    return call.shaped(tensor, name, {count, width});
}

}  // namespace ds_rocm_compat::ragged
