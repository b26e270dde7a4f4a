// A GEMV on integer weights multiplies integers, four to an instruction. The inputs beside each 16 bytes of weights, a run, share
// a scale and become 16-bit integers, of two signed bytes each. That rounds them less than fp16 would round the run's largest.
#include "integer.h"

#include "../common/cells.h"
#include "by_rows.h"

namespace ds_rocm_compat::kernels {
namespace {

using platform::Bytes16;

constexpr int kLargestInput = 127 * 257;
constexpr int kThreads = 256;

template <int kBits> constexpr int kRunSize = 128 / kBits;

struct alignas(8) RunHeader {
    float scale;
    int sum;
};

// One sequence's inputs. A plane has 16 bytes for each run, which hold eight inputs: the low digits of four and their high ones,
// then those of the other four. Neighbouring threads take neighbouring runs, and so read neighbouring bytes.
template <int kBits> struct Digits {
    static constexpr int kPlanes = kRunSize<kBits> / kRun;
    Bytes16 planes[kPlanes];
    RunHeader header;

    static DS_INLINE unsigned plane_at(unsigned runs, unsigned plane, unsigned run) { return plane * runs + run; }
    static DS_INLINE unsigned header_at(unsigned runs, unsigned run) { return 2 * kPlanes * runs + run; }

    DS_INLINE void load(const float* sequence, unsigned runs, unsigned run)
    {
#pragma unroll
        for (int i = 0; i < kPlanes; i++) planes[i] = *advanced(reinterpret_cast<const Bytes16*>(sequence), plane_at(runs, i, run));
        header = *advanced(reinterpret_cast<const RunHeader*>(sequence), header_at(runs, run));
    }
};

// A thread takes eight inputs.
template <int kBits> __global__ __launch_bounds__(kThreads) void make_digits(Product p, float* digits)
{
    using Layout = Digits<kBits>;
    const Linear& linear = p.linear;
    const int wanted = (blockIdx.y * kThreads + threadIdx.x) * kRun, k = min(wanted, linear.inputs - kRun);
    Inputs<float, 1> inputs(p, blockIdx.x);
    float values[kRun];
    inputs.measure<kThreads>(linear);
    inputs.read_normalised(linear, k, values);
    float largest = 0, not_finite = 0;
#pragma unroll
    for (float value : values) largest = fmaxf(largest, fabsf(value)), not_finite += value * 0;
    largest = across_lanes(largest + not_finite, Layout::kPlanes, [](float a, float b) { return a > b || a != a ? a : b; });
    const float factor = kLargestInput / fmaxf(largest, 1e-30f);
    uint32_t words[4] = {};
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kRun; i++) {
        // In the order in which masks take the weights out of their words.
        const float whole = rintf(values[kBits == 4 ? i % 4 * 2 + i / 4 : i] * factor);
        const int number = whole;
        words[i / 4 * 2] |= uint32_t(number & 0xff) << i % 4 * 8, words[i / 4 * 2 + 1] |= uint32_t((number + 128) >> 8 & 0xff) << i % 4 * 8;
        sum += whole;
    }
    sum = across_lanes(sum, Layout::kPlanes, [](float a, float b) { return a + b; });
    if (k != wanted) return;
    const unsigned runs = linear.inputs / kRunSize<kBits>, run = k / kRunSize<kBits>, plane = k / kRun % Layout::kPlanes;
    float* sequence = digits + int64_t(blockIdx.x) * linear.inputs;
    reinterpret_cast<Bytes16*>(sequence)[Layout::plane_at(runs, plane, run)] = {words[0], words[1], words[2], words[3]};
    if (plane == 0) reinterpret_cast<RunHeader*>(sequence)[Layout::header_at(runs, run)] = {largest / kLargestInput, int(sum)};
}

// A row of weights, whose scales are of type S.
template <int kBits, typename S> struct IntegerRow {
    struct Weights {
        Bytes16 codes;
        S scale;
        uint8_t zero_point;

        DS_INLINE uint32_t word(int i) const { return i == 0 ? codes.x : i == 1 ? codes.y : i == 2 ? codes.z : codes.w; }
    };
    static constexpr int kSize = kRunSize<kBits>;
    static constexpr bool kHasNorm = false;
    template <int> static constexpr int kRows = 4;
    template <int R> static constexpr int kEnoughThreads = R == 1 ? 1 << 17 : 1 << 16;
    const Bytes16* codes;
    const S* scales;
    const uint8_t* zero_points;
    int group_bits;
    bool has_zero_points;

    DS_INLINE void point(const Linear& linear, const Matrix& matrix, int row)
    {
        const unsigned first_group = row * linear.integers.groups;
        codes = static_cast<const Bytes16*>(matrix.weight) + int64_t(row) * (linear.inputs / kSize);
        scales = static_cast<const S*>(matrix.scales) + first_group, zero_points = matrix.zero_points + first_group;
        group_bits = linear.integers.group_bits, has_zero_points = linear.parts[0].zero_points;
    }

    template <bool kOnce> DS_INLINE void load(Weights& weights, unsigned k) const
    {
        const Bytes16* address = advanced(codes, k / kSize);
        weights.codes = kOnce ? platform::load_once(address) : *address;
        weights.scale = *advanced(scales, k >> group_bits);
        weights.zero_point = has_zero_points ? zero_points[k >> group_bits] : 1 << (kBits - 1);
    }

    static DS_INLINE float scale(const Linear&, int) { return 1; }
};

}  // namespace

namespace by_rows {

template <int kBits, typename Row, int R> struct Operand<Digits<kBits>, Row, R> {
    const Inputs<float, R> inputs;
    const unsigned runs;
    Digits<kBits> digits[R];

    DS_INLINE Operand(const Product& p, int first) : inputs(p, first), runs(p.linear.inputs / Row::kSize) {}

    DS_INLINE void fetch(unsigned k)
    {
#pragma unroll
        for (int r = 0; r < R; r++) digits[r].load(inputs.rows[r], runs, k / Row::kSize);
    }

    template <int kRows>
    DS_INLINE void add_products(const typename Row::Weights (&weights)[kRows], unsigned, float (&sums)[R * kRows], float (&)[R])
    {
#pragma unroll
        for (int o = 0; o < kRows; o++) {
            // Codes of 8 bits become signed, and so does their zero point.
            const int zero_point = weights[o].zero_point - (kBits == 8 ? 128 : 0);
            const auto four_codes = [&](int i) {
                return kBits == 8 ? weights[o].word(i) ^ 0x80808080 : weights[o].word(i / 2) >> i % 2 * 4 & 0x0f0f0f0f;
            };
#pragma unroll
            for (int r = 0; r < R; r++) {
                int low = __mul24(-zero_point, digits[r].header.sum), high = 0;
#pragma unroll
                for (int i = 0; i < Digits<kBits>::kPlanes; i++) {
                    const Bytes16 plane = digits[r].planes[i];
                    low = platform::dot4(four_codes(2 * i + 1), plane.z, platform::dot4(four_codes(2 * i), plane.x, low));
                    high = platform::dot4(four_codes(2 * i + 1), plane.w, platform::dot4(four_codes(2 * i), plane.y, high));
                }
                float& sum = sums[r * kRows + o];
                sum = fmaf(float(high * 256 + low), to_float(weights[o].scale) * digits[r].header.scale, sum);
            }
        }
    }
};

}  // namespace by_rows

namespace {

constexpr int kRowsOfThread = 4;

// A thread takes eight weights in each of a few rows.
template <int kBits, typename S>
__global__ __launch_bounds__(Cell::kThreads) void dequantize_rows(Matrix matrix, Integers format, int first_row, int inputs, Array out)
{
    using Codes = std::conditional_t<kBits == 4, uint32_t, uint64_t>;
    const Cell cell(inputs / kRun);
    const int first = cell.row * kRowsOfThread, k = cell.column * kRun;
    if (first >= matrix.outputs) return;
    Codes codes[kRowsOfThread];
    S scales[kRowsOfThread];
    uint8_t zero_points[kRowsOfThread];
#pragma unroll
    for (int r = 0; r < kRowsOfThread; r++) {
        const unsigned row = first_row + min(first + r, matrix.outputs - 1), group = row * format.groups + (k >> format.group_bits);
        codes[r] = static_cast<const Codes*>(matrix.weight)[int64_t(row) * (inputs / kRun) + cell.column];
        scales[r] = static_cast<const S*>(matrix.scales)[group];
        zero_points[r] = matrix.zero_points ? matrix.zero_points[group] : 1 << (kBits - 1);
    }
#pragma unroll
    for (int r = 0; r < kRowsOfThread; r++) {
        // A small integer in the low bits of 2 to the 23 is a float at once, with no conversion.
        const auto shifted = [](uint32_t number) { return __uint_as_float(0x4b000000 | number); };
        float values[kRun];
#pragma unroll
        for (int i = 0; i < kRun; i++)
            values[i] = (shifted(codes[r] >> i * kBits & ((1 << kBits) - 1)) - shifted(zero_points[r])) * to_float(scales[r]);
        if (first + r < matrix.outputs) write(out, int64_t(first + r) * inputs + k, values);
    }
}

template <int kBits> void multiply_in(const Product& given, float* digits, Stream stream)
{
    platform::launch(make_digits<kBits>, dim3(given.batch, ceil_div(given.linear.inputs, kThreads * kRun)), kThreads, 0, stream, given,
                     digits);
    Product p = given;
    p.x = digits;
    dispatch(p.linear.integers.scale_type, [&](auto scale) {
        using Row = IntegerRow<kBits, decltype(scale)>;
        (p.batch == 1 ? by_rows::launch<Digits<kBits>, Row, 1> : by_rows::launch<Digits<kBits>, Row, kTexts>)(p, stream);
    });
}

void multiply_integers(const Product& p, float* digits, Stream stream)
{
    (p.linear.integers.bits == 4 ? multiply_in<4> : multiply_in<8>)(p, digits, stream);
}

void dequantize(const Linear& linear, int part, int first_row, int rows, Array out, Stream stream)
{
    Matrix matrix = linear.parts[part];
    matrix.outputs = rows;
    dispatch(linear.integers.scale_type, [&](auto scale) {
        using S = decltype(scale);
        Cell::launch(linear.integers.bits == 4 ? dequantize_rows<4, S> : dequantize_rows<8, S>, ceil_div(rows, kRowsOfThread),
                     linear.inputs / kRun, stream, matrix, linear.integers, first_row, linear.inputs, out);
    });
}

}  // namespace

const IntegerKernels* integer_kernels()
{
    static const IntegerKernels table{multiply_integers, dequantize};
    return &table;
}

}  // namespace ds_rocm_compat::kernels
