// The three number types, and how they are read and written.
#pragma once

#include <type_traits>

#include "../../platform/gpu.h"
#include "types.h"

namespace ds_rocm_compat::kernels {

// Bare bits: the vendors' own types differ between releases, and are slow to compile.
struct Float16 {
    uint16_t bits;
};
struct BFloat16 {
    uint16_t bits;
};

DS_INLINE float to_float(float value) { return value; }
DS_INLINE float to_float(Float16 value) { return platform::half_to_float(value.bits); }
DS_INLINE float to_float(BFloat16 value) { return __uint_as_float(uint32_t(value.bits) << 16); }

DS_INLINE void assign(float& target, float value) { target = value; }
DS_INLINE void assign(Float16& target, float value) { target.bits = platform::float_to_half(value); }
DS_INLINE void assign(BFloat16& target, float value)
{
    const uint32_t bits = __float_as_uint(value);
    target.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
}

DS_INLINE float read(const void* data, Type type, int64_t index)
{
    if (type == Type::Float32) return static_cast<const float*>(data)[index];
    const uint16_t bits = static_cast<const uint16_t*>(data)[index];
    return type == Type::Float16 ? to_float(Float16{bits}) : to_float(BFloat16{bits});
}

// To the nearest value of the type.
DS_INLINE float rounded(Type type, float value)
{
    const auto as = [&](auto element) { return assign(element, value), to_float(element); };
    return type == Type::Float32 ? value : type == Type::Float16 ? as(Float16()) : as(BFloat16());
}

// With an offset of 32 bits, AMD's loads keep an address that all threads share in scalar registers.
template <typename T> DS_INLINE const T* advanced(const T* address, unsigned elements)
{
    return reinterpret_cast<const T*>(reinterpret_cast<const char*>(address) + elements * unsigned(sizeof(T)));
}

template <int N> DS_INLINE void clear(float (&values)[N])
{
#pragma unroll
    for (float& value : values) value = 0;
}

template <typename T> constexpr int kPerLoad = sizeof(platform::Bytes16) / sizeof(T);

// N neighbouring elements in registers. They are loaded 16 bytes at a time, and widened when they are used.
template <typename T, int N> struct Pack {
    platform::Bytes16 loads[N / kPerLoad<T>];

    // `kOnce`: no other block needs these bytes, so caches need not keep them.
    template <bool kOnce = false> DS_INLINE void load(const T* address)
    {
        const auto* from = reinterpret_cast<const platform::Bytes16*>(address);
#pragma unroll
        for (int i = 0; i < N / kPerLoad<T>; i++) loads[i] = kOnce ? platform::load_once(from + i) : from[i];
    }

    DS_INLINE float operator[](int i) const
    {
        const platform::Bytes16 load = loads[i / kPerLoad<T>];
        const int position = i * sizeof(T) / 4 % 4;
        const uint32_t word = position == 0 ? load.x : position == 1 ? load.y : position == 2 ? load.z : load.w;
        if constexpr (sizeof(T) == 4) return __uint_as_float(word);
        else return to_float(T{uint16_t(i % 2 ? word >> 16 : word)});
    }
};

template <typename T> struct Pack<T, 1> {
    T element;

    template <bool kOnce = false> DS_INLINE void load(const T* address) { element = *address; }

    DS_INLINE float operator[](int) const { return to_float(element); }
};

template <typename T, int V> DS_INLINE Pack<T, V> load_or_zero(const void* array, int64_t index)
{
    Pack<T, V> pack = {};
    if (array) pack.load(static_cast<const T*>(array) + index);
    return pack;
}

// Elements that the kernels for whole rows take at once.
constexpr int kRun = 8;

template <typename T, int N> DS_INLINE void store(T* address, const float (&values)[N])
{
    if constexpr (N == 1) {
        assign(*address, values[0]);
    } else {
        uint32_t words[N * sizeof(T) / 4];
#pragma unroll
        for (int i = 0; i < N * int(sizeof(T)) / 4; i++) {
            if constexpr (sizeof(T) == 4) {
                words[i] = __float_as_uint(values[i]);
            } else {
                T low, high;
                assign(low, values[2 * i]), assign(high, values[2 * i + 1]);
                words[i] = low.bits | uint32_t(high.bits) << 16;
            }
        }
#pragma unroll
        for (int i = 0; i < N / kPerLoad<T>; i++)
            reinterpret_cast<platform::Bytes16*>(address)[i] = {words[4 * i], words[4 * i + 1], words[4 * i + 2], words[4 * i + 3]};
    }
}

template <int N> DS_INLINE void read(const void* data, Type type, int64_t index, float (&values)[N])
{
    const auto as = [&](auto element) {
        Pack<decltype(element), N> pack;
        pack.load(static_cast<const decltype(element)*>(data) + index);
#pragma unroll
        for (int i = 0; i < N; i++) values[i] = pack[i];
    };
    if constexpr (N == 1) values[0] = read(data, type, index);
    else if (type == Type::Float32) as(float());
    else if (type == Type::Float16) as(Float16());
    else as(BFloat16());
}

template <int N> DS_INLINE void write(Array array, int64_t index, const float (&values)[N])
{
    if (array.type == Type::Float32) store(static_cast<float*>(array.data) + index, values);
    else if (array.type == Type::Float16) store(static_cast<Float16*>(array.data) + index, values);
    else store(static_cast<BFloat16*>(array.data) + index, values);
}

DS_INLINE float activate(Activation activation, float x)
{
    if (activation == Activation::None) return x;
    if (activation == Activation::Relu) return x < 0 ? 0 : x;
    if (activation == Activation::Gelu) return 0.5f * x * (1 + erff(x * 0.70710678f));
    // (1 + tanh y) / 2 is the sigmoid of 2 y.
    constexpr float kLog2E = 1.44269504f;
    const float slope = activation == Activation::Silu ? kLog2E : kLog2E * 1.59576912f + kLog2E * 0.0713548163f * x * x;
    return x * platform::reciprocal(1 + platform::power_of_two(-slope * x));
}

template <int V> DS_INLINE void activate_all(Activation activation, float (&values)[V])
{
    // One branch for them all.
    const auto with = [&](Activation known) {
#pragma unroll
        for (float& value : values) value = activate(known, value);
    };
    if (activation == Activation::Relu) with(Activation::Relu);
    else if (activation == Activation::Gelu) with(Activation::Gelu);
    else if (activation == Activation::GeluTanh) with(Activation::GeluTanh);
    else if (activation == Activation::Silu) with(Activation::Silu);
}

// For the engine, which has only the 16-bit types.
template <typename Body> void dispatch_16(Type type, Body body)
{
    if (type == Type::Float16) body(Float16());
    else if (type == Type::BFloat16) body(BFloat16());
    else throw std::invalid_argument("This kernel does not support the type.");
}

// Calls `body` with a value of the type.
template <typename Body> void dispatch(Type type, Body body)
{
    if (type == Type::Float32) body(float());
    else dispatch_16(type, body);
}

// Also with how many elements a thread takes at once, in rows this wide.
template <typename Body> void dispatch_runs(Type type, int64_t width, Body body)
{
    dispatch(type, [&](auto element) {
        constexpr int V = kPerLoad<decltype(element)>;
        if (width % V) body(element, std::integral_constant<int, 1>());
        else body(element, std::integral_constant<int, V>());
    });
}

}  // namespace ds_rocm_compat::kernels
