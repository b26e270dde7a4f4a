// What all of our kernels' callers name. All arithmetic is in fp32.
#pragma once

#include <cstdint>

namespace ds_rocm_compat::kernels {

using Stream = void*;

enum class Type { Float32, Float16, BFloat16 };
enum class Activation { None, Relu, Gelu, GeluTanh, Silu };

constexpr int size_of(Type type) { return type == Type::Float32 ? 4 : 2; }
constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// An array whose type is known only at run time.
struct Array {
    void* data;
    Type type;
};

// Something added to attention scores. A stride of 0 broadcasts; null data adds nothing.
struct Addend {
    const void* data;
    int64_t text_stride, head_stride, query_stride, key_stride;
};

}  // namespace ds_rocm_compat::kernels
