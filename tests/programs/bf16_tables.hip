// Reads 64-bit inputs from stdin, converts each on the device, and writes a row of 14 results for each.
#include <hip/hip_bf16.h>
#include <hip/hip_runtime.h>

#include <cstdio>
#include <vector>

#ifdef THROUGH_DEEPSPEED
#include "conversion_utils.h"
#define TO_BF16(name, Int, value) conversion::to<__hip_bfloat16>(Int(value))
#define FROM_BF16(name, Int, value) (sizeof(Int) > 2 ? conversion::to<Int>(value) : __bfloat162##name##_rn(value))
#else
#define TO_BF16(name, Int, value) __##name##2bfloat16_rn(Int(value))
#define FROM_BF16(name, Int, value) __bfloat162##name##_rn(value)
#endif

constexpr int kColumns = 14;

__device__ uint16_t bits(__hip_bfloat16 value) { return __builtin_bit_cast(uint16_t, value); }

__global__ void convert(const uint64_t* inputs, uint64_t* rows)
{
    const uint64_t input = inputs[blockIdx.x];
    const auto as_bf16 = __builtin_bit_cast(__hip_bfloat16, uint16_t(input));
    uint64_t* row = rows + blockIdx.x * kColumns;
#define BOTH_WAYS(column, name, Int)                \
    row[column] = bits(TO_BF16(name, Int, input)); \
    row[6 + column] = FROM_BF16(name, Int, as_bf16);
    BOTH_WAYS(0, short, int16_t)
    BOTH_WAYS(1, ushort, uint16_t)
    BOTH_WAYS(2, int, int32_t)
    BOTH_WAYS(3, uint, uint32_t)
    BOTH_WAYS(4, ll, int64_t)
    BOTH_WAYS(5, ull, uint64_t)
    row[12] = bits(__double2bfloat16(double(int32_t(input))));
    row[13] = bits(__float2bfloat162_rn(float(int16_t(input))).y);
}

int main()
{
    std::vector<uint64_t> inputs(1 << 17);
    const size_t count = fread(inputs.data(), 8, inputs.size(), stdin);
    uint64_t *given, *rows;
    (void)hipMalloc(&given, count * 8);
    (void)hipMalloc(&rows, count * 8 * kColumns);
    (void)hipMemcpy(given, inputs.data(), count * 8, hipMemcpyHostToDevice);
    convert<<<count, 1>>>(given, rows);
    fwrite(rows, 8 * kColumns, count, stdout);  // the rig's device memory is the host's
}
