// The products of DeepSpeed's layers, whose inputs have the weights' type.
#include "by_columns.h"
#include "by_rows.h"

namespace ds_rocm_compat::kernels {
namespace {

template <typename W, int R> void launch_typed(const Product& p, Stream stream)
{
    constexpr int V = kPerLoad<W>;
    (p.linear.inputs_first ? by_columns::launch_narrow<W, W, V, R, false>
                           : by_rows::launch<W, by_rows::PlainRow<W, V, false, false>, R>)(p, stream);
}

}  // namespace

void multiply_typed(const Product& p, Stream stream)
{
    dispatch(p.linear.type, [&](auto weight) {
        using W = decltype(weight);
        (p.batch == 1 ? launch_typed<W, 1> : launch_typed<W, kTexts>)(p, stream);
    });
}

}  // namespace ds_rocm_compat::kernels
