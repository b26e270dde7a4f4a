// The fused route's GEMVs, whose inputs are fp32.
#include "by_columns.h"
#include "by_rows.h"

namespace ds_rocm_compat::kernels {
namespace {

template <typename W, int R> void launch_aligned(const Product& p, Stream stream)
{
    (p.linear.inputs_first ? by_columns::launch_wide<W, R> : by_rows::launch<float, by_rows::PlainRow<W, kPerLoad<W>>, R>)(p, stream);
}

template <typename W> void launch_unaligned(const Product& p, Stream stream)
{
    (p.linear.inputs_first ? by_columns::launch_narrow<float, W, 1, 1> : by_rows::launch<float, by_rows::PlainRow<W, 1>, 1>)(p, stream);
}

}  // namespace

Gemv gemv_variant(const Product& p)
{
    if (!loads_are_aligned(p.linear, p.linear.inputs_first ? p.linear.outputs() : p.linear.inputs)) return Gemv::Unaligned;
    if (p.batch == 1) return p.linear.inputs_first && by_columns::wide_grid<1>(p).z > 1 ? Gemv::OneRowSplit : Gemv::OneRow;
    return p.linear.inputs_first && by_columns::wide_grid<kTexts>(p).z > 1 ? Gemv::FourRowsSplit : Gemv::FourRows;
}

void multiply(const Product& p, Stream stream)
{
    dispatch(p.linear.type, [&](auto weight) {
        using W = decltype(weight);
        if (gemv_variant(p) == Gemv::Unaligned) launch_unaligned<W>(p, stream);
        else (p.batch == 1 ? launch_aligned<W, 1> : launch_aligned<W, kTexts>)(p, stream);
    });
}

}  // namespace ds_rocm_compat::kernels
