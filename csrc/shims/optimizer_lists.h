// The fused optimizers walk the memory of a parameter, its gradient and its state side by side.
#pragma once

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <vector>

namespace ds_rocm_compat {

using TensorLists = std::vector<std::vector<at::Tensor>>;

// Whether the elements of each list's tensor `index` lie in the same order, with no gaps.
inline bool lie_alike(const TensorLists& lists, size_t index)
{
    const auto all = [&](auto holds) {
        return std::all_of(lists.begin(), lists.end(), [&](const auto& list) { return holds(list.at(index)); });
    };
    return all([](const at::Tensor& t) { return t.is_contiguous(); }) || all([&](const at::Tensor& t) {
               return t.sizes() == lists[0][index].sizes() && t.is_contiguous(at::MemoryFormat::ChannelsLast);
           });
}

// Where some do not, runs `step` on contiguous copies of these, and writes the results back. Else returns false.
template <typename Step> bool step_on_copies(const TensorLists& lists, Step step)
{
    TensorLists copies;
    for (size_t index = 0; !lists.empty() && index < lists[0].size(); index++) {
        if (lie_alike(lists, index)) continue;
        if (copies.empty()) copies = lists;
        for (auto& list : copies) list.at(index) = list.at(index).contiguous();
    }
    if (copies.empty()) return false;
    step(copies);
    for (size_t kind = 1; kind < lists.size(); kind++)  // the first list has the gradients
        for (size_t index = 0; index < lists[kind].size(); index++)
            if (!lists[kind][index].is_same(copies[kind][index])) lists[kind][index].detach().copy_(copies[kind][index].detach());
    return true;
}

// The kernels keep sizes in 32 bits. Where a tensor is larger, runs `step` on parts of it. Else returns false.
// The tensors must lie alike.
template <typename Step> bool step_in_parts(const TensorLists& lists, Step step)
{
    constexpr int64_t kLargest = 1 << 30;
    const auto is_large = [](const at::Tensor& t) { return t.numel() > kLargest; };
    if (lists.empty() || std::none_of(lists[0].begin(), lists[0].end(), is_large)) return false;
    TensorLists parts(lists.size());
    for (size_t kind = 0; kind < lists.size(); kind++)
        for (const at::Tensor& whole : lists[kind])
            for (const at::Tensor& part : whole.detach().as_strided({whole.numel()}, {1}).split(kLargest)) parts[kind].push_back(part);
    step(parts);
    return true;
}

}  // namespace ds_rocm_compat
