#include "rows.h"

#include <algorithm>

namespace ds_rocm_compat {
namespace {

constexpr int kWarp = 32;  // a whole wave on RDNA, half of one on CDNA
constexpr int kMaxThreads = 256;
constexpr int64_t kMaxBlocks = 1 << 20;  // HIP counts a grid's threads in 32 bits

__device__ float widen(float value) { return value; }
__device__ float widen(__half value) { return __half2float(value); }
using bf16::widen;

template <typename T> __device__ T narrow(float value)
{
    if constexpr (std::is_same_v<T, float>) return value;
    else if constexpr (std::is_same_v<T, __half>) return __float2half(value);
    else return bf16::round(value);
}

template <typename Combine> __device__ float reduce_block(float value, Combine combine)
{
    __shared__ float partial[kMaxThreads / kWarp];
    for (int distance = 1; distance < kWarp; distance *= 2) value = combine(value, __shfl_xor(value, distance, kWarp));
    if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = value;
    __syncthreads();
    value = partial[0];
    for (unsigned warp = 1; warp < blockDim.x / kWarp; warp++) value = combine(value, partial[warp]);
    __syncthreads();
    return value;
}

__device__ float sum_block(float value)
{
    return reduce_block(value, [](float a, float b) { return a + b; });
}

int threads_for(int64_t row_length) { return row_length <= kMaxThreads ? 64 : kMaxThreads; }

template <typename T> __global__ __launch_bounds__(kMaxThreads) void norm_rows(const Norm<T> n)
{
    for (int64_t row = blockIdx.x; row < n.rows; row += gridDim.x) {
        const int64_t start = row * n.width;
        const auto element = [&](int64_t i) {
            float value = widen(n.input[start + i]);
            if (n.bias) value += widen(n.bias[i]);
            if (n.residual) value += widen(n.residual[start + i]);
            return value;
        };
        float mean = 0, squares = 0;
        if (n.beta) {
            for (int64_t i = threadIdx.x; i < n.width; i += blockDim.x) mean += element(i);
            mean = sum_block(mean) / n.width;
        }
        for (int64_t i = threadIdx.x; i < n.width; i += blockDim.x) squares += (element(i) - mean) * (element(i) - mean);
        const float scale = rsqrtf(sum_block(squares) / n.width + n.epsilon);
        for (int64_t i = threadIdx.x; i < n.width; i += blockDim.x) {
            const float value = element(i);
            if (n.sum_output) n.sum_output[start + i] = narrow<T>(value);
            n.output[start + i] = narrow<T>((value - mean) * scale * widen(n.gamma[i]) + (n.beta ? widen(n.beta[i]) : 0));
        }
    }
}

// Each thread handles one element of one head: its query, key and value.
template <typename T> __global__ __launch_bounds__(kMaxThreads) void split_heads(const SplitHeads<T> s)
{
    const int column = blockIdx.y * blockDim.x + threadIdx.x;
    const int head = column / s.head_size, i = column % s.head_size;
    if (head >= s.heads) return;
    const int sample = blockIdx.x / s.tokens, token = blockIdx.x % s.tokens;
    const T* row = s.qkv + int64_t(blockIdx.x) * (s.heads + 2 * s.kv_heads) * s.head_size;
    const T* query = row + head * s.head_size;
    const T* key = row + (s.heads + head / (s.heads / s.kv_heads)) * s.head_size;
    const T* value = key + s.kv_heads * s.head_size;
    T new_query = query[i], new_key = key[i];
    if (i < s.rotary_size) {
        const int half = s.rotary_size / 2;
        const int pair = s.rotate_half ? i % half : i / 2;
        const int partner = s.rotate_half ? (i + half) % s.rotary_size : i ^ 1;
        const float angle = 1 / powf(s.rope_theta, float(pair) / half) * (s.positions ? s.positions[blockIdx.x] : s.past + token);
        const float cosine = cosf(angle), sine = partner > i ? -sinf(angle) : sinf(angle);
        new_query = narrow<T>(widen(query[i]) * cosine + widen(query[partner]) * sine);
        new_key = narrow<T>(widen(key[i]) * cosine + widen(key[partner]) * sine);
    }
    const int64_t plane = int64_t(sample) * s.heads + head;
    const int64_t cached = (plane * s.capacity + s.past + token) * s.head_size + i;
    s.query[(plane * s.tokens + token) * s.head_size + i] = new_query;
    s.keys[cached] = new_key;
    s.values[cached] = value[i];
}

template <typename T> __global__ __launch_bounds__(kMaxThreads) void softmax_rows(const Softmax<T> s)
{
    const int64_t sample = blockIdx.z, head = blockIdx.y, query = blockIdx.x;
    const auto row_of = [&](const Addend<T>& addend) {
        return addend.data + sample * addend.batch_stride + head * addend.head_stride + query * addend.query_stride;
    };
    const T *mask = row_of(s.mask), *alibi = row_of(s.alibi);
    T* scores = s.scores + ((sample * s.heads + head) * s.queries + query) * s.keys;
    const auto logit = [&](int key) {
        if (key < s.first_key + query || key > s.last_key + query) return -INFINITY;
        float value = widen(scores[key]) * s.scale;
        if (s.alibi.data) value += widen(alibi[key * s.alibi.key_stride]);
        if (s.mask.data) value += widen(mask[key * s.mask.key_stride]);
        return value;
    };
    float highest = -INFINITY, total = 0;
    for (int key = threadIdx.x; key < s.keys; key += blockDim.x) highest = fmaxf(highest, logit(key));
    highest = reduce_block(highest, [](float a, float b) { return fmaxf(a, b); });
    // A padding row may see no key at all. It gets zeros: NaN would spread to the real rows.
    if (highest == -INFINITY) highest = 0;
    for (int key = threadIdx.x; key < s.keys; key += blockDim.x) total += __expf(logit(key) - highest);
    total = sum_block(total);
    const float share = total == 0 ? 0 : 1 / total;
    for (int key = threadIdx.x; key < s.keys; key += blockDim.x) scores[key] = narrow<T>(__expf(logit(key) - highest) * share);
}

}  // namespace

template <typename T> void launch(const Norm<T>& n, hipStream_t stream)
{
    hipLaunchKernelGGL(norm_rows<T>, dim3(std::min(n.rows, kMaxBlocks)), dim3(threads_for(n.width)), 0, stream, n);
}

template <typename T> void launch(const SplitHeads<T>& s, hipStream_t stream)
{
    const dim3 grid(s.batch * s.tokens, (s.heads * s.head_size + kMaxThreads - 1) / kMaxThreads);
    hipLaunchKernelGGL(split_heads<T>, grid, dim3(kMaxThreads), 0, stream, s);
}

template <typename T> void launch(const Softmax<T>& s, hipStream_t stream)
{
    hipLaunchKernelGGL(softmax_rows<T>, dim3(s.queries, s.heads, s.batch), dim3(threads_for(s.keys)), 0, stream, s);
}

#define INSTANTIATE(T)                                       \
    template void launch(const Norm<T>&, hipStream_t);       \
    template void launch(const SplitHeads<T>&, hipStream_t); \
    template void launch(const Softmax<T>&, hipStream_t);
INSTANTIATE(float)
INSTANTIATE(__half)
INSTANTIATE(__hip_bfloat16)

}  // namespace ds_rocm_compat
