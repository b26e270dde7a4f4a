// Stands in for libhipblas: column-major GEMM that sums in fp32, and checks its arguments as strictly.
#include <algorithm>
#include <cstring>
#include <vector>

#include "runtime.h"

namespace {

enum Status { Success = 0, NotInitialized = 1, InvalidValue = 3, NotSupported = 7, InvalidEnum = 10 };
enum Type { Float = 0, Half = 2, BFloat16 = 14 };
constexpr int kNoTranspose = 111, kComputeFloat = 2, kDefaultAlgorithm = 160;

size_t size_of(int type) { return type == Float ? 4 : 2; }

void widen(const char* from, int type, long count, float* to)
{
    if (type == Float) memcpy(to, from, count * 4);
    if (type == Half)
        for (long i = 0; i < count; i++) to[i] = reinterpret_cast<const _Float16*>(from)[i];
    if (type == BFloat16)
        for (long i = 0; i < count; i++)
            to[i] = __builtin_bit_cast(float, uint32_t(reinterpret_cast<const uint16_t*>(from)[i]) << 16);
}

void narrow(float value, int type, char* to)
{
    const auto bits = __builtin_bit_cast(uint32_t, value);
    if (type == Float) *reinterpret_cast<float*>(to) = value;
    if (type == Half) *reinterpret_cast<_Float16*>(to) = value;
    if (type == BFloat16)
        *reinterpret_cast<uint16_t*>(to) = value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// A matrix as it lies in memory.
struct Stored {
    char* data;
    int type;
    long rows, columns, leading, stride;

    char* column(long batch, long index) const { return data + (batch * stride + index * leading) * size_of(type); }
    char* end(long batches) const { return column(batches - 1, columns - 1) + rows * size_of(type); }
    bool on_device(long batches) const { return !rows || !columns || rig::is_device_memory(data, end(batches) - data); }
};

void multiply(const Stored& a, bool a_transposed, const Stored& b, bool b_transposed, const Stored& c, long batch, float alpha, float beta)
{
    const long m = c.rows, n = c.columns, k = a_transposed ? a.rows : a.columns;
    std::vector<float> right(k * n), sums(m * n), line(std::max({m, n, k}));
    for (long column = 0; column < b.columns; column++) {
        widen(b.column(batch, column), b.type, b.rows, line.data());
        for (long row = 0; row < b.rows; row++) right[b_transposed ? row * k + column : column * k + row] = line[row];
    }
    for (long column = 0; column < a.columns; column++) {
        widen(a.column(batch, column), a.type, a.rows, line.data());
        for (long j = 0; j < n; j++) {
            if (a_transposed) {
                float sum = 0;
#pragma omp simd reduction(+ : sum)
                for (long l = 0; l < k; l++) sum += line[l] * right[j * k + l];
                sums[j * m + column] = sum;
            } else {
                const float factor = right[j * k + column];
                for (long i = 0; i < m; i++) sums[j * m + i] += line[i] * factor;
            }
        }
    }
    for (long j = 0; j < n; j++) {
        widen(c.column(batch, j), c.type, m, line.data());
        for (long i = 0; i < m; i++)
            narrow(alpha * sums[j * m + i] + (beta ? beta * line[i] : 0), c.type, c.column(batch, j) + i * size_of(c.type));
    }
}

}  // namespace

extern "C" {

int hipblasCreate(void** handle)
{
    *handle = handle;
    return rig_gpu_count() ? Success : NotInitialized;
}

int hipblasDestroy(void*) { return Success; }
int hipblasSetStream(void* handle, void*) { return handle ? Success : NotInitialized; }

int hipblasGemmStridedBatchedEx_v2(void* handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                                   char* a, int a_type, int lda, long long a_stride,
                                   char* b, int b_type, int ldb, long long b_stride, const float* beta,
                                   char* c, int c_type, int ldc, long long c_stride,
                                   int batches, int compute_type, int algorithm)
{
    if (!handle) return NotInitialized;
    if (algorithm != kDefaultAlgorithm) return InvalidEnum;
    const bool known_type = a_type == Float || a_type == Half || a_type == BFloat16;
    if (!known_type || b_type != a_type || c_type != a_type || compute_type != kComputeFloat) return NotSupported;
    const bool a_transposed = op_a != kNoTranspose, b_transposed = op_b != kNoTranspose;
    const Stored left{a, a_type, a_transposed ? k : m, a_transposed ? m : k, lda, a_stride};
    const Stored right{b, b_type, b_transposed ? n : k, b_transposed ? k : n, ldb, b_stride};
    const Stored result{c, c_type, m, n, ldc, c_stride};
    if (m < 0 || n < 0 || k < 0 || batches < 0 || lda < left.rows || ldb < right.rows || ldc < m) return InvalidValue;
    if (!m || !n || !batches) return Success;
    if (!left.on_device(batches) || !right.on_device(batches) || !result.on_device(batches)) {
        rig::record_fault("GEMM operand out of bounds of device memory");
        return Success;
    }
    for (long batch = 0; batch < batches; batch++)
        multiply(left, a_transposed, right, b_transposed, result, batch, *alpha, *beta);
    return Success;
}

int hipblasGemmEx_v2(void* handle, int op_a, int op_b, int m, int n, int k, const float* alpha,
                     char* a, int a_type, int lda, char* b, int b_type, int ldb, const float* beta,
                     char* c, int c_type, int ldc, int compute_type, int algorithm)
{
    return hipblasGemmStridedBatchedEx_v2(handle, op_a, op_b, m, n, k, alpha, a, a_type, lda, 0, b, b_type, ldb, 0,
                                          beta, c, c_type, ldc, 0, 1, compute_type, algorithm);
}
}

// hipBLAS 3 has them without the suffix.
asm(".globl hipblasGemmEx, hipblasGemmStridedBatchedEx\n"
    ".set hipblasGemmEx, hipblasGemmEx_v2\n"
    ".set hipblasGemmStridedBatchedEx, hipblasGemmStridedBatchedEx_v2");
