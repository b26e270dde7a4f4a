// Contiguous copies of parts of tensors.
#pragma once

#include "../kernels/copy/copy.h"
#include "call.h"

namespace ds_rocm_compat {

// Up to three copies in one launch. Their rows have one length.
class Copier {
public:
    // Of `source` as if it had up to five such sizes and strides. The last two sizes become `rows` and `columns`, by padding with zeros.
    Tensor add(const Call& call, const Tensor& source, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t rows, int64_t columns)
    {
        at::DimVector shape(sizes);
        shape.end()[-2] = rows, shape.back() = columns;
        const Tensor copy = empty_on_gpu(shape, source.scalar_type());
        call.require(copy.numel() <= columns * INT32_MAX && source.element_size() <= 8, "the tensor is too large");
        kernels::Copy& c = copies_.each[count_++];
        c = {data(source), data(copy), int(source.element_size()), {1, 1, 1, 1, 1}, {}, int(sizes.end()[-2]), int(sizes.back())};
        std::copy_backward(shape.begin(), shape.end(), std::end(c.sizes));
        std::copy_backward(strides.begin(), strides.end(), std::end(c.strides));
        return copy;
    }

    void run() const { launch(copies_, stream()); }

private:
    kernels::Copies copies_{};
    int count_ = 0;
};

inline Tensor padded_copy(const Call& call, const Tensor& source, at::IntArrayRef sizes, at::IntArrayRef strides, int64_t rows,
                          int64_t columns)
{
    Copier copier;
    const Tensor copy = copier.add(call, source, sizes, strides, rows, columns);
    copier.run();
    return copy;
}

}  // namespace ds_rocm_compat
