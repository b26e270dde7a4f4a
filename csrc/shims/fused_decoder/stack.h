// One token through a stack of decoder layers: five launches for each.
#pragma once

#include <algorithm>
#include <functional>
#include <vector>

#include "../../kernels/kernels.h"

namespace ds_rocm_compat::decoder {

using namespace kernels;

enum Stage { kQkv, kProjection, kUp, kDown, kStages };

struct Layer {
    Linear linears[kStages];
    Heads heads;
    int window;  // keys that a token sees, its own among them; 0 for all
};

// The keys and values of some layers in one buffer: [layers, 2, batch, heads, capacity, padded size].
struct CacheGroup {
    char* data;
    Type type;
    int layers, capacity, begin, end;  // the slots of the past tokens
};

// Does one product's sums, of the operand that `Step` names, and says where they are.
using Blas = std::function<Sums(int layer, Stage stage)>;

struct Step {
    int batch, past_tokens;
    Array input, output;  // the output has the hidden state after the last layer, or after each
    int every_layer;
    int normalises;  // the last of them, with the stack's final norm
    float* scratch;
    Rotary rotary;  // optional
    Frequencies frequencies;  // optional, in its place
    Mask mask;
    std::vector<CacheGroup> cache;
    Stream stream;
    Blas blas;  // optional
    Array operand;
};

class Stack {
public:
    Stack(std::vector<Layer> layers, Norm final_norm)
        : layers_(std::move(layers)), final_norm_(final_norm), width_(layers_.at(0).linears[kQkv].inputs)
    {
        for (const Layer& layer : layers_)
            for (const Linear& linear : layer.linears) widest_ = std::max(widest_, linear.outputs());
    }

    int64_t scratch_floats(int batch) const
    {
        int64_t workspace = 0;
        for (const Layer& layer : layers_) workspace = std::max(workspace, workspace_floats(layer.heads, batch));
        return 4 * room(batch) + workspace;
    }

    void run(const Step& step) const
    {
        const int64_t each = room(step.batch);
        float *hidden = step.scratch, *inner = hidden + each, *attended = inner + each, *table = attended + each, *workspace = table + each;
        const Rotary rotary =
            step.frequencies.positions ? make_rotary(step.frequencies, step.batch, layers_[0].heads.size, table, step.stream) : step.rotary;
        widen(step.input, hidden, step.batch * width_, step.stream);
        int index = 0;
        for (const CacheGroup& group : step.cache) {
            char* keys = group.data;
            for (int i = 0; i < group.layers; i++, index++) {
                const Layer& layer = layers_.at(index);
                const auto product = [&](Stage stage, const float* x, float* out, Array copy = {}) {
                    compute(step, index, stage, {layer.linears[stage], step.batch, x, out, out == hidden, copy});
                };
                const int64_t bytes =
                    int64_t(step.batch) * layer.heads.keys * group.capacity * layer.heads.padded_size() * size_of(group.type);
                const int first = layer.window ? std::max(group.begin, group.end + 1 - layer.window) : group.begin;
                const Cache cache{keys, keys + bytes, group.type, group.capacity, first, group.end};
                Mask mask = step.mask;
                mask.offset = step.past_tokens - group.end;

                product(kQkv, hidden, inner);
                attend({layer.heads, rotary, cache, mask, step.batch, inner, attended, workspace}, step.stream);
                product(kProjection, attended, hidden);
                product(kUp, hidden, inner);
                product(kDown, inner, hidden, output_of(step, index));
                keys += 2 * bytes;
            }
        }
        if (!step.normalises) return;
        Product last{layers_[0].linears[kQkv], step.batch, hidden};
        last.linear.norm = final_norm_;
        normalise(last, output_of(step, index - 1), step.stream);
    }

private:
    int64_t room(int batch) const { return (int64_t(batch) * widest_ + 63) / 64 * 64; }

    Array output_of(const Step& step, size_t index) const
    {
        if (!step.every_layer) return index + 1 == layers_.size() ? step.output : Array{};
        return {static_cast<char*>(step.output.data) + index * step.batch * width_ * size_of(step.output.type), step.output.type};
    }

    static void compute(const Step& step, int layer, Stage stage, const Product& product)
    {
        if (!step.blas) return multiply(product, step.stream);
        normalise(product, step.operand, step.stream);
        complete(product, step.blas(layer, stage), step.stream);
    }

    std::vector<Layer> layers_;
    Norm final_norm_;
    int width_, widest_ = 0;
};

}  // namespace ds_rocm_compat::decoder
