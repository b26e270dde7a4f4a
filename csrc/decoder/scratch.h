// Where a call's steps leave their results.
#pragma once

#include <algorithm>

#include "call.h"

namespace ds_rocm_compat::decoder {

enum class Destination { Residual, Scratch, Operand, PrefillAttention };

// Of a linear step's result. With BLAS, most results skip the fp32 scratch.
inline Destination destination_of(const Call& call, int index)
{
    if (call.steps[index].adds_to_residual) return Destination::Residual;
    const Step& next = call.steps[index + 1];
    if (next.kind == StepKind::Attention && call.is_prefill) return Destination::PrefillAttention;
    return call.uses_blas && next.kind == StepKind::Linear && !next.linear.norm.gain ? Destination::Operand : Destination::Scratch;
}

// Whether our GEMV leaves the norm to a launch of its own.
inline bool norms_apart(const Linear& linear)
{
    return linear.norm.gain && linear.norm.centred && !linear.inputs_first && !linear.integers.kernels;
}

// Where the parts of a call's scratch memory begin, in floats. The residual stream is first.
struct Scratch {
    int64_t ropes[kMostRopes], results[2], workspace, splits, digits, end = 0;
    bool has_splits = false;

    explicit Scratch(const Call& call)
    {
        int widest = call.head && call.step_count ? call.width : 0,
            widest_digits = call.head && call.head->integers.kernels ? call.width : 0;
        int64_t most_workspace = 0;
        for (int i = 0; i < call.step_count; i++) {
            const Step& step = call.steps[i];
            if (step.kind == StepKind::Attention && !call.is_prefill)
                most_workspace = std::max(most_workspace, workspace_floats(step.attention.heads, call.rows()));
            if (step.kind != StepKind::Linear) continue;
            if (destination_of(call, i) == Destination::Scratch) widest = std::max(widest, step.linear.outputs());
            if (!call.uses_blas && norms_apart(step.linear)) widest = std::max(widest, step.linear.inputs);
            if (step.linear.integers.kernels) widest_digits = std::max(widest_digits, step.linear.inputs);
            has_splits |= !call.uses_blas && step.linear.inputs_first;
        }
        const int64_t rows = call.rows();
        take(rows * call.width);
        for (int i = 0; i < kMostRopes; i++) ropes[i] = take(rows * 2 * call.ropes[i].frequencies.size);
        for (int64_t& result : results) result = take(rows * widest);
        workspace = take(most_workspace);
        digits = take(call.uses_blas ? 0 : rows * widest_digits);
        splits = take(has_splits * sizeof(SplitWorkspace) / sizeof(float));
    }

private:
    int64_t take(int64_t floats)
    {
        const int64_t start = end;
        end += (floats + 63) / 64 * 64;
        return start;
    }
};

}  // namespace ds_rocm_compat::decoder
