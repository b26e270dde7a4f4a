// Takes new tokens through a list of steps. For a few of them, each step is one launch.
#pragma once

#include <functional>
#include <utility>

#include "scratch.h"

namespace ds_rocm_compat::decoder {

// Multiplies some rows by a step's weights, and says where the sums are. They last until the next call.
using Blas = std::function<Sums(const Linear& linear, const void* operand)>;
// Attends over a prompt in one layer, and says where the result is, as an operand.
using Prefill = std::function<const void*(int layer)>;
// Sums the call's exchange over the ranks, in place.
using AllReduce = std::function<void()>;

// A bit for each variant of a kernel that the call would run, so that the self-check sees every one.
inline int variants_of(const Call& call)
{
    constexpr int kFirstGemvBit = 4;
    int found = 0;
    for (const Step* step = call.steps; step < call.steps + call.step_count; step++) {
        if (step->kind == StepKind::Linear && !call.uses_blas)
            found |= 1 << (kFirstGemvBit + int(gemv_variant({step->linear, call.rows()})));
        if (step->kind != StepKind::Attention || call.is_prefill) continue;
        const int window = step->attention.window;
        Attention attention{step->attention.heads};
        attention.batch = call.rows(), attention.tokens = call.tokens;
        attention.cache.last = window ? std::min(call.past_tokens, window - 1) : call.past_tokens;
        const AttentionVariant variant = attention_variant(attention);
        found |= 1 << (2 * variant.splits_keys + variant.groups_heads);
    }
    return found;
}

class Run {
public:
    Run(const Call& call, Blas blas, Prefill prefill, AllReduce all_reduce)
        : call_(call),
          blas_(std::move(blas)),
          prefill_(std::move(prefill)),
          all_reduce_(std::move(all_reduce)),
          scratch_(call),
          residual_(call.scratch),
          splits_(scratch_.has_splits ? reinterpret_cast<SplitWorkspace*>(call.scratch + scratch_.splits) : nullptr),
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
        if (call_.embedding.table) embed(call_.embedding, residual_, call_.rows(), call_.width, splits_, call_.stream);
        else widen(call_.input, residual_, call_.rows() * call_.width, splits_, call_.stream);
        for (int i = 0; i < call_.step_count; i++) {
            const Step& step = call_.steps[i];
            switch (step.kind) {
                case StepKind::Linear: linear(i); break;
                case StepKind::Attention: attention(i); break;
                case StepKind::Norm: normalise(product_of(step), call_.stream); break;
            }
            if (!step.adds_to_residual) continue;
            x_ = residual_;
            trace();
        }
        if (call_.head) project({*call_.head, call_.rows(), x_, nullptr, false, call_.logits});
    }

private:
    Product product_of(const Step& step) const
    {
        const Array output{step.ends_layer && call_.outputs ? call_.outputs[step.layer] : nullptr, call_.output_type};
        return {step.linear, call_.rows(), x_, step.adds_to_residual ? residual_ : nullptr, step.adds_to_residual, output, splits_};
    }

    float* result_other_than(const void* taken) const
    {
        float* first = call_.scratch + scratch_.results[0];
        return taken == first ? call_.scratch + scratch_.results[1] : first;
    }

    // The linear step that follows, if one does.
    const Linear* linear_after(int index) const
    {
        if (index + 1 == call_.step_count) return call_.head;
        return call_.steps[index + 1].kind == StepKind::Linear ? &call_.steps[index + 1].linear : nullptr;
    }

    void linear(int index)
    {
        const Destination destination = destination_of(call_, index);
        Product product = product_of(call_.steps[index]);
        if (destination == Destination::PrefillAttention) {
            prompt_ = {product, sums_of(product), call_.queries};
            return;
        }
        if (destination == Destination::Operand) product.copy = call_.operand;
        if (destination == Destination::Scratch) {
            const bool is_normed_first = !call_.uses_blas && norms_apart(product.linear);
            product.out = result_other_than(is_normed_first ? result_other_than(x_) : x_);
        }
        const Linear* next = call_.uses_blas && destination == Destination::Residual ? linear_after(index) : nullptr;
        if (call_.steps[index].is_summed_over_ranks) finish(product, sums_of_all_ranks(product), next);
        else project(product, next);
        if (destination == Destination::Operand) operand_ = call_.operand.data;
        x_ = product.out;
    }

    // With a `next` step, it also makes the operand of that.
    void finish(const Product& product, const Sums& sums, const Linear* next)
    {
        if (!next) return complete(product, sums, call_.stream);
        complete_and_normalise(product, sums, {*next, product.batch, product.out, nullptr, false, call_.operand}, call_.stream);
        operand_ = call_.operand.data;
    }

    void project(Product product, const Linear* next = nullptr)
    {
        if (call_.uses_blas) return finish(product, sums_of(product), next);
        if (const IntegerKernels* kernels = product.linear.integers.kernels)
            return kernels->multiply(product, call_.scratch + scratch_.digits, call_.stream);
        if (norms_apart(product.linear)) {
            float* normed = result_other_than(product.x);
            normalise({product.linear, product.batch, product.x, normed}, call_.stream);
            product.x = normed, product.linear.norm = {};
        }
        multiply(product, call_.stream);
    }

    Sums sums_of(const Product& product)
    {
        if (operand_) return blas_(product.linear, std::exchange(operand_, nullptr));
        normalise({product.linear, product.batch, product.x, nullptr, false, call_.operand}, call_.stream);
        return blas_(product.linear, call_.operand.data);
    }

    Sums sums_of_all_ranks(const Product& product)
    {
        Product own{product.linear, product.batch, product.x, nullptr, false, call_.exchange, splits_};
        own.linear.parts[0].bias = nullptr;
        project(own);
        all_reduce_();
        return {{call_.exchange.data}, call_.exchange.type};
    }

    void attention(int index)
    {
        const AttentionStep& step = call_.steps[index].attention;
        if (layer_in_group_ == group_->layers) group_++, layer_in_group_ = 0;
        const CacheGroup& group = *group_;
        const int64_t bytes = int64_t(call_.batch) * step.heads.keys * group.capacity * step.heads.padded_size() * size_of(group.type);
        char* keys = group.data + 2 * bytes * layer_in_group_++;
        const int first = step.window ? std::max(group.begin, group.end + 1 - step.window) : group.begin;
        const Cache cache{keys, keys + bytes, group.type, group.capacity, first, group.end};
        Attention attention{step.heads, ropes_[step.rope], cache, call_.mask, call_.rows(), call_.tokens, x_};
        attention.mask.offset = call_.past_tokens - group.end;
        if (call_.is_prefill) {
            place_prompt(attention, prompt_, call_.stream);
            operand_ = prefill_(call_.steps[index].layer);
            return;
        }
        if (call_.tokens > 1) {
            Prompt completed{{{}, call_.rows()}, {{x_}, Type::Float32}};
            completed.qkv.linear.parts[0].outputs = call_.steps[index - 1].linear.outputs();
            place_prompt(attention, completed, call_.stream);
        }
        const Linear* next = linear_after(index);
        const bool makes_operand = call_.uses_blas && next && !next->norm.gain;
        float* out = result_other_than(x_);
        attention.out = makes_operand ? call_.operand : Array{out, Type::Float32};
        attention.workspace = call_.scratch + scratch_.workspace;
        attend(attention, call_.stream);
        if (makes_operand) operand_ = call_.operand.data;
        x_ = out;
    }

    void trace()
    {
        for (int i = 0; i < call_.trace.count; i++, trace_ += call_.width)
            widen({residual_ + int64_t(call_.trace.rows[i]) * call_.width, Type::Float32}, trace_, call_.width, nullptr, call_.stream);
    }

    const Call& call_;
    const Blas blas_;
    const Prefill prefill_;
    const AllReduce all_reduce_;
    const Scratch scratch_;
    float* const residual_;
    SplitWorkspace* const splits_;
    const float* x_;  // the next step's input
    const void* operand_ = nullptr;  // the same for BLAS, if it has been made already
    const CacheGroup* group_;
    int layer_in_group_ = 0;
    float* trace_;
    Rotary ropes_[kMostRopes];
    Prompt prompt_;
};

}  // namespace ds_rocm_compat::decoder
