// Takes new tokens through a list of steps. In decode, each step is one launch.
#pragma once

#include <algorithm>
#include <functional>

#include "call.h"

namespace ds_rocm_compat::decoder {

// Multiplies the call's operand by the weights of one step, and says where the sums are.
using Blas = std::function<Sums(int step)>;

enum class Destination { Residual, Scratch, Operand, PrefillAttention };

// Of a linear step's result. With BLAS, most results skip the fp32 scratch.
inline Destination destination_of(const Call& call, int index)
{
    if (call.steps[index].adds_to_residual) return Destination::Residual;
    const Step& next = call.steps[index + 1];
    if (next.kind == StepKind::Attention && call.is_prefill()) return Destination::PrefillAttention;
    return call.uses_blas && next.kind == StepKind::Linear && !next.linear.norm.gain ? Destination::Operand : Destination::Scratch;
}

// Where the parts of a call's scratch memory begin, in floats. The residual stream is first.
struct Scratch {
    int64_t ropes[kMostRopes], results[2], workspace, end = 0;

    explicit Scratch(const Call& call)
    {
        int widest = 0;
        int64_t most_workspace = 0;
        for (int i = 0; i < call.step_count; i++) {
            const Step& step = call.steps[i];
            if (step.kind == StepKind::Linear && destination_of(call, i) == Destination::Scratch)
                widest = std::max(widest, step.linear.outputs());
            if (step.kind == StepKind::Attention && !call.is_prefill())
                most_workspace = std::max(most_workspace, workspace_floats(step.attention.heads, call.batch));
        }
        const int64_t rows = call.rows();
        take(rows * call.width);
        for (int i = 0; i < kMostRopes; i++) ropes[i] = take(rows * 2 * call.ropes[i].frequencies.size);
        for (int64_t& result : results) result = take(rows * widest);
        workspace = take(most_workspace);
    }

private:
    int64_t take(int64_t floats)
    {
        const int64_t start = end;
        end += (floats + 63) / 64 * 64;
        return start;
    }
};

// A bit for each variant of a kernel that the call would run, so that the self-check sees every one.
inline int variants_of(const Call& call)
{
    constexpr int kFirstGemvBit = 4;
    int found = 0;
    for (const Step* step = call.steps; step < call.steps + call.step_count; step++) {
        if (step->kind == StepKind::Linear && !call.uses_blas)
            found |= 1 << (kFirstGemvBit + int(gemv_variant({step->linear, call.batch})));
        if (step->kind != StepKind::Attention || call.is_prefill()) continue;
        const int window = step->attention.window;
        Attention attention{step->attention.heads};
        attention.batch = call.batch;
        attention.cache.last = window ? std::min(call.past_tokens, window - 1) : call.past_tokens;
        const AttentionVariant variant = attention_variant(attention);
        found |= 1 << (2 * variant.splits_keys + variant.groups_heads);
    }
    return found;
}

class Run {
public:
    Run(const Call& call, Blas blas)
        : call_(call),
          blas_(std::move(blas)),
          scratch_(call),
          residual_(call.scratch),
          x_(residual_),
          group_(call.cache),
          trace_(call.trace.out)
    {
    }

    void launch_all()
    {
        for (int i = 0; i < kMostRopes; i++) {
            const Rope& rope = call_.ropes[i];
            float* table = call_.scratch + scratch_.ropes[i];
            ropes_[i] = rope.frequencies.size ? make_rotary(rope.frequencies, call_.rows(), table, call_.stream) : rope.angles;
        }
        widen(call_.input, residual_, call_.rows() * call_.width, call_.stream);
        for (int i = 0; i < call_.step_count; i++) {
            const Step& step = call_.steps[i];
            switch (step.kind) {
                case StepKind::Linear: linear(i); break;
                case StepKind::Attention: attention(step.attention); break;
                case StepKind::Norm: normalise(product_of(step), call_.stream); break;
            }
            if (!step.adds_to_residual) continue;
            x_ = residual_;
            trace();
        }
    }

private:
    Product product_of(const Step& step) const
    {
        const Array output{step.ends_layer ? call_.outputs[step.layer] : nullptr, call_.output_type};
        return {step.linear, call_.rows(), x_, step.adds_to_residual ? residual_ : nullptr, step.adds_to_residual, output};
    }

    float* free_result() const
    {
        float* first = call_.scratch + scratch_.results[0];
        return x_ == first ? call_.scratch + scratch_.results[1] : first;
    }

    void linear(int index)
    {
        const Destination destination = destination_of(call_, index);
        Product product = product_of(call_.steps[index]);
        if (destination == Destination::Scratch) product.out = free_result();
        if (destination == Destination::Operand) product.copy = call_.operand;
        if (call_.uses_blas) {
            if (x_) normalise({product.linear, product.batch, x_, nullptr, false, call_.operand}, call_.stream);
            const Sums sums = blas_(index);
            if (destination == Destination::PrefillAttention) prompt_ = {product, sums, call_.tokens, call_.queries};
            else complete(product, sums, call_.stream);
        } else {
            multiply(product, call_.stream);
        }
        x_ = product.out;
    }

    void attention(const AttentionStep& step)
    {
        if (layer_in_group_ == group_->layers) group_++, layer_in_group_ = 0;
        const CacheGroup& group = *group_;
        const int64_t bytes = int64_t(call_.batch) * step.heads.keys * group.capacity * step.heads.padded_size() * size_of(group.type);
        char* keys = group.data + 2 * bytes * layer_in_group_++;
        const int first = step.window ? std::max(group.begin, group.end + 1 - step.window) : group.begin;
        const Cache cache{keys, keys + bytes, group.type, group.capacity, first, group.end};
        Mask mask = call_.mask;
        mask.offset = call_.past_tokens - group.end;
        float* out = call_.is_prefill() ? nullptr : free_result();
        const Attention attention{step.heads, ropes_[step.rope], cache, mask, call_.rows(), x_, out, call_.scratch + scratch_.workspace};
        if (call_.is_prefill()) place_prompt(attention, prompt_, call_.stream);
        else attend(attention, call_.stream);
        x_ = out;
    }

    void trace()
    {
        for (int i = 0; i < call_.trace.count; i++, trace_ += call_.width)
            widen({residual_ + int64_t(call_.trace.rows[i]) * call_.width, Type::Float32}, trace_, call_.width, call_.stream);
    }

    const Call& call_;
    const Blas blas_;
    const Scratch scratch_;
    float* const residual_;
    const float* x_;  // the next step's input; null if that is with BLAS already
    const CacheGroup* group_;
    int layer_in_group_ = 0;
    float* trace_;
    Rotary ropes_[kMostRopes];
    Prompt prompt_;
};

}  // namespace ds_rocm_compat::decoder
