// The fused route's products, whose inputs are fp32.
#include "by_columns.h"
#include "by_rows.h"

namespace ds_rocm_compat::kernels {
namespace {

template <typename W, int V, int R> void launch(const Product& p, Stream stream)
{
    (p.linear.inputs_first ? by_columns::launch<float, W, V, R> : by_rows::launch<float, by_rows::PlainRow<W, V>, R>)(p, stream);
}

}  // namespace

Gemv gemv_variant(const Product& p)
{
    if (!loads_are_aligned(p.linear, p.linear.inputs_first ? p.linear.outputs() : p.linear.inputs)) return Gemv::Unaligned;
    return p.batch == 1 ? Gemv::OneRow : Gemv::FourRows;
}

void multiply(const Product& p, Stream stream)
{
    const Gemv variant = gemv_variant(p);
    dispatch(p.linear.type, [&](auto weight) {
        using W = decltype(weight);
        if (variant == Gemv::Unaligned) launch<W, 1, 1>(p, stream);
        else if (variant == Gemv::OneRow) launch<W, kPerLoad<W>, 1>(p, stream);
        else launch<W, kPerLoad<W>, kTexts>(p, stream);
    });
}

}  // namespace ds_rocm_compat::kernels
