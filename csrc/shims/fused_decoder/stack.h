// New tokens through a stack of decoder layers. One for each text takes five launches a layer.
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
    int batch, tokens, past_tokens;  // `tokens` are new, in each text
    Array input, output;  // the output has the hidden state after the last layer, or after each
    int every_layer;
    int normalises;  // the last of them, with the stack's final norm
    float* scratch;
    Rotary rotary;  // optional
    Frequencies frequencies;  // optional, in its place
    Mask mask;
    std::vector<CacheGroup> cache;
    Stream stream;
    Blas blas;  // optional for one token. For more, it also attends before the projection, and heeds no window
    Array operand;  // with `blas`
    void* queries;  // for that attention

    int rows() const { return batch * tokens; }
};

class Stack {
public:
    Stack(std::vector<Layer> layers, Norm final_norm)
        : layers_(std::move(layers)), final_norm_(final_norm), width_(layers_.at(0).linears[kQkv].inputs)
    {
        for (const Layer& layer : layers_) widest_ = std::max({widest_, layer.linears[kQkv].outputs(), layer.linears[kUp].outputs()});
    }

    int64_t scratch_floats(int batch, int tokens) const
    {
        const int rows = batch * tokens;
        const int64_t always = room(rows, width_) + room(rows, 2 * head_size());
        if (tokens > 1) return always;
        int64_t workspace = 0;
        for (const Layer& layer : layers_) workspace = std::max(workspace, workspace_floats(layer.heads, rows));
        return always + room(rows, widest_) + room(rows, attended_width()) + workspace;
    }

    void run(const Step& step) const
    {
        const int rows = step.rows();
        float *hidden = step.scratch, *table = hidden + room(rows, width_);
        float *inner = nullptr, *attended = nullptr, *workspace = nullptr;  // a prompt has none
        if (step.tokens == 1) {
            inner = table + room(rows, 2 * head_size());
            attended = inner + room(rows, widest_);
            workspace = attended + room(rows, attended_width());
        }
        float* activated = step.blas ? nullptr : inner;  // BLAS takes it straight from the operand
        const Rotary rotary =
            step.frequencies.positions ? make_rotary(step.frequencies, rows, head_size(), table, step.stream) : step.rotary;
        widen(step.input, hidden, rows * width_, step.stream);
        int index = 0;
        for (const CacheGroup& group : step.cache) {
            char* keys = group.data;
            for (int i = 0; i < group.layers; i++, index++) {
                const Layer& layer = layers_.at(index);
                const auto product = [&](Stage stage, const float* x, float* out, Array copy = {}) {
                    compute(step, index, stage, {layer.linears[stage], rows, x, out, out == hidden, copy});
                };
                const int64_t bytes =
                    int64_t(step.batch) * layer.heads.keys * group.capacity * layer.heads.padded_size() * size_of(group.type);
                const int first = layer.window ? std::max(group.begin, group.end + 1 - layer.window) : group.begin;
                const Cache cache{keys, keys + bytes, group.type, group.capacity, first, group.end};
                Mask mask = step.mask;
                mask.offset = step.past_tokens - group.end;

                const Attention attention{layer.heads, rotary, cache, mask, rows, inner, attended, workspace};
                if (step.tokens > 1) {
                    const Product qkv{layer.linears[kQkv], rows, hidden};
                    place_prompt(attention, {qkv, sums_by_blas(step, index, kQkv, qkv), step.tokens, step.queries}, step.stream);
                } else {
                    product(kQkv, hidden, inner);
                    attend(attention, step.stream);
                }
                product(kProjection, attended, hidden);
                product(kUp, hidden, activated, step.operand);
                product(kDown, activated, hidden, output_of(step, index));
                keys += 2 * bytes;
            }
        }
        if (!step.normalises) return;
        Product last{layers_[0].linears[kQkv], rows, hidden};
        last.linear.norm = final_norm_;
        normalise(last, output_of(step, index - 1), step.stream);
    }

private:
    static int64_t room(int rows, int width) { return (int64_t(rows) * width + 63) / 64 * 64; }
    int head_size() const { return layers_[0].heads.size; }
    int attended_width() const { return layers_[0].linears[kProjection].inputs; }

    Array output_of(const Step& step, size_t index) const
    {
        if (!step.every_layer) return index + 1 == layers_.size() ? step.output : Array{};
        return {static_cast<char*>(step.output.data) + index * step.rows() * width_ * size_of(step.output.type), step.output.type};
    }

    static Sums sums_by_blas(const Step& step, int layer, Stage stage, const Product& product)
    {
        if (product.x) normalise(product, step.operand, step.stream);
        return step.blas(layer, stage);
    }

    static void compute(const Step& step, int layer, Stage stage, const Product& product)
    {
        if (step.blas) complete(product, sums_by_blas(step, layer, stage, product), step.stream);
        else multiply(product, step.stream);
    }

    std::vector<Layer> layers_;
    Norm final_norm_;
    int width_, widest_ = 0;
};

}  // namespace ds_rocm_compat::decoder
