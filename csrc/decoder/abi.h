// Describes the structs, enums and limits that Python needs. models/fused/abi.py makes ctypes classes of them.
#pragma once

#include <cstddef>
#include <type_traits>
#include <typeinfo>

#include "../kernels/sampling/next_token.h"
#include "../kernels/sampling/sampling.h"
#include "call.h"
#include "python.h"

namespace ds_rocm_compat::decoder {

// A name in ctypes, or the id of a struct.
template <typename T> const char* type_id()
{
    static_assert(std::is_class_v<T> || std::is_pointer_v<T> || sizeof(T) == sizeof(int) || std::is_same_v<T, int64_t>);
    if (std::is_class_v<T>) return typeid(T).name();
    if (std::is_pointer_v<T>) return "c_void_p";
    return std::is_same_v<T, float> ? "c_float" : std::is_same_v<T, int64_t> ? "c_int64" : "c_int";
}

struct Field {
    const char *name, *type;
    size_t length, offset;  // the length is 0 unless it is an array
};

inline void append(const Owned& list, PyObject* item)
{
    if (PyList_Append(list.get(), owned(item).get())) throw PythonError();
}

inline void add_struct(const Owned& structs, const char* name, const char* id, size_t size, std::initializer_list<Field> fields)
{
    const Owned rows = owned(PyList_New(0));
    for (const Field& field : fields) append(rows, Py_BuildValue("ssnn", field.name, field.type, field.length, field.offset));
    append(structs, Py_BuildValue("ssnO", name, id, size, rows.get()));
}

#define F(name) Field{#name, type_id<std::remove_extent_t<decltype(S::name)>>(), std::extent_v<decltype(S::name)>, offsetof(S, name)}
#define STRUCT(Struct, ...) { using S = Struct; add_struct(structs, #Struct, type_id<S>(), sizeof(S), {__VA_ARGS__}); }
#define CONSTANT(name) append(constants, Py_BuildValue("si", #name, int(name)))

// A struct comes after those that it holds.
inline PyObject* describe_abi(PyObject*)
{
    const Owned structs = owned(PyList_New(0)), constants = owned(PyList_New(0));
    STRUCT(Array, F(data), F(type));
    STRUCT(Norm, F(gain), F(shift), F(epsilon), F(centred), F(gain_offset));
    STRUCT(Matrix, F(weight), F(bias), F(outputs), F(scales), F(zero_points));
    STRUCT(Integers, F(kernels), F(bits), F(groups), F(group_bits), F(scale_type));
    STRUCT(Linear, F(type), F(norm), F(parts), F(inputs), F(inputs_first), F(activation), F(gated), F(last_words), F(integers));
    STRUCT(Heads, F(queries), F(keys), F(size), F(scale), F(norm_type), F(query_norm), F(key_norm), F(soft_cap));
    STRUCT(AttentionStep, F(heads), F(window), F(rope));
    STRUCT(Step, F(kind), F(adds_to_residual), F(is_summed_over_ranks), F(layer), F(ends_layer), F(linear), F(attention));
    STRUCT(Rotary, F(cos), F(sin), F(type), F(size), F(batch_stride));
    STRUCT(Frequencies, F(frequencies), F(size), F(scale), F(positions), F(position_stride), F(position_offset));
    STRUCT(Rope, F(angles), F(frequencies));
    STRUCT(Mask, F(data), F(element_size), F(batch_stride), F(offset));
    STRUCT(CacheGroup, F(data), F(type), F(layers), F(capacity), F(begin), F(end));
    STRUCT(Trace, F(rows), F(count), F(out));
    STRUCT(Embedding, F(tokens), F(type), F(table), F(vocabulary), F(scale), F(position_table), F(most_positions), F(positions),
           F(position_offset));
    STRUCT(Call, F(steps), F(step_count), F(width), F(batch), F(tokens), F(past_tokens), F(uses_blas), F(is_prefill), F(input),
           F(embedding), F(head), F(logits), F(outputs), F(output_type), F(scratch), F(ropes), F(mask), F(cache), F(operand), F(exchange),
           F(queries), F(trace), F(device), F(stream));
    STRUCT(Processing, F(penalty), F(first_penalised), F(shortest), F(temperature), F(top_k), F(dropped_share), F(min_p));
    STRUCT(NextToken, F(logits), F(logit_stride), F(soft_cap), F(batch), F(vocabulary), F(processing), F(noise), F(sequences),
           F(sequence_stride), F(length), F(end_tokens), F(end_count), F(padding), F(report), F(workspace), F(stream));
    STRUCT(Scores, F(given), F(out), F(batch), F(vocabulary), F(stream));
    STRUCT(Penalty, F(text), F(length), F(penalty), F(temperature));
    STRUCT(Cut, F(top), F(count), F(share), F(fewest));
    CONSTANT(Type::Float32), CONSTANT(Type::Float16), CONSTANT(Type::BFloat16);
    CONSTANT(Activation::None), CONSTANT(Activation::Relu), CONSTANT(Activation::Gelu), CONSTANT(Activation::GeluTanh),
        CONSTANT(Activation::Silu);
    CONSTANT(StepKind::Linear), CONSTANT(StepKind::Attention), CONSTANT(StepKind::Norm);
    CONSTANT(Progress::Going), CONSTANT(Progress::NotANumber);
    CONSTANT(kLargestHead), CONSTANT(kHeadAlignment), CONSTANT(kLargestTop), CONSTANT(kKeysOfOneVariant);
    return Py_BuildValue("OO", structs.get(), constants.get());
}

#undef F
#undef STRUCT
#undef CONSTANT

}  // namespace ds_rocm_compat::decoder
