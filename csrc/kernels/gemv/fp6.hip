#include "fp6.h"

#include "by_rows.h"

namespace ds_rocm_compat::kernels {
namespace {

constexpr int kPackers = 256;
constexpr float kShortfall = 4096;

// Four weights, from the spare bits of three words.
DS_INLINE uint32_t fourth_word(uint32_t a, uint32_t b, uint32_t c)
{
    return (a >> 5 & 0x03030303) | (b >> 3 & 0x0c0c0c0c) | (c >> 1 & 0x10101010) | (c << 1 & 0x80808080);
}

DS_INLINE float weight_of(uint32_t a, uint32_t b, uint32_t c, int i)
{
    const uint32_t word = i / 4 == 0 ? a : i / 4 == 1 ? b : i / 4 == 2 ? c : fourth_word(a, b, c);
    return platform::half_in_word((i % 2 ? word : word << 8) & 0x9f009f00, i % 4 / 2);
}

struct Fp6Row {
    struct Weights {
        platform::Bytes16 words;
        uint64_t last_words;

        DS_INLINE float operator[](int i) const
        {
            return i < 16 ? weight_of(words.x, words.y, last_words, i) : weight_of(words.z, words.w, last_words >> 32, i - 16);
        }
    };
    using Gain = Float16;
    static constexpr int kSize = kFp6Run;
    static constexpr bool kHasNorm = false;
    template <int> static constexpr int kRows = 4;
    template <int R> static constexpr int kEnoughThreads = by_rows::kEnoughThreads<R>;
    const platform::Bytes16* words;
    const uint64_t* last_words;

    DS_INLINE void point(const Linear& linear, const Matrix& matrix, int row)
    {
        const int64_t first = int64_t(row) * (linear.inputs / kSize);
        words = static_cast<const platform::Bytes16*>(matrix.weight) + first,
        last_words = static_cast<const uint64_t*>(linear.last_words) + first;
    }

    template <bool kOnce> DS_INLINE void load(Weights& weights, unsigned k) const
    {
        const unsigned run = k / kSize;
        weights = {kOnce ? platform::load_once(words + run) : words[run], last_words[run]};
    }

    static DS_INLINE float scale(const Linear& linear, int row)
    {
        return to_float(static_cast<const Float16*>(linear.parts[0].scales)[row]) * kShortfall;
    }
};

// A thread takes sixteen weights.
__global__ __launch_bounds__(kPackers) void pack_weights(const Float16* weights, Fp6Matrix m, int64_t groups)
{
    const int64_t group = int64_t(blockIdx.x) * kPackers + threadIdx.x;
    if (group >= groups) return;
    uint32_t bytes[4] = {};
#pragma unroll
    for (int i = 0; i < 16; i++)
        bytes[i / 4] |= uint32_t(platform::float_to_half(to_float(weights[16 * group + i]) / kShortfall) >> 8 & 0x9f) << i % 4 * 8;
    static_cast<uint32_t*>(m.words)[2 * group] = bytes[0] | (bytes[3] & 0x03030303) << 5;
    static_cast<uint32_t*>(m.words)[2 * group + 1] = bytes[1] | (bytes[3] & 0x0c0c0c0c) << 3;
    static_cast<uint32_t*>(m.last_words)[group] = bytes[2] | (bytes[3] & 0x10101010) << 1 | (bytes[3] & 0x80808080) >> 1;
}

template <typename T> __global__ __launch_bounds__(kPackers) void unpack_weights(Fp6Matrix m, T* weights)
{
    const int row = blockIdx.x, first = (blockIdx.y * kPackers + threadIdx.x) * 16;
    if (first >= m.columns) return;
    const int64_t start = int64_t(row) * m.columns + first;
    const uint32_t *words = static_cast<const uint32_t*>(m.words) + start / 8,
                   last = static_cast<const uint32_t*>(m.last_words)[start / 16];
    const float scale = (m.scales ? to_float(static_cast<const Float16*>(m.scales)[row]) : 1) * kShortfall;
    float values[16];
#pragma unroll
    for (int i = 0; i < 16; i++) values[i] = weight_of(words[0], words[1], last, i) * scale;
    store(weights + start, values);
}

}  // namespace

void pack(const void* weights, const Fp6Matrix& m, Stream stream)
{
    const int64_t groups = int64_t(m.rows) * m.columns / 16;
    platform::launch(pack_weights, dim3((groups + kPackers - 1) / kPackers), kPackers, 0, stream, static_cast<const Float16*>(weights), m,
                     groups);
}

void unpack(const Fp6Matrix& m, Array weights, Stream stream)
{
    dispatch_16(weights.type, [&](auto element) {
        using T = decltype(element);
        platform::launch(unpack_weights<T>, dim3(m.rows, ceil_div(m.columns, 16 * kPackers)), kPackers, 0, stream, m,
                         static_cast<T*>(weights.data));
    });
}

void multiply(const Fp6Matrix& m, const void* x, int batch, Array out, Stream stream)
{
    Product p{{}, batch, x, nullptr, false, out};
    p.linear.parts[0] = {m.words, nullptr, m.rows, m.scales};
    p.linear.inputs = m.columns, p.linear.last_words = m.last_words;
    dispatch_16(out.type, [&](auto element) {
        using X = decltype(element);
        (batch == 1 ? by_rows::launch<X, Fp6Row, 1> : by_rows::launch<X, Fp6Row, kTexts>)(p, stream);
    });
}

}  // namespace ds_rocm_compat::kernels
