// The two sums over all 2^32 inputs that ../reference/README.md defines, on the host.
#include <cstdio>

int main()
{
    uint64_t of_signed = 0, of_unsigned = 0;
    for (uint64_t i = 0; i < uint64_t(1) << 32; i++) {
        of_signed += __builtin_bit_cast(uint16_t, __int2bfloat16_rn(int32_t(i))) * (2 * i + 1);
        of_unsigned += __builtin_bit_cast(uint16_t, __uint2bfloat16_rn(uint32_t(i))) * (2 * i + 1);
    }
    printf("%016lx %016lx\n", of_signed, of_unsigned);
}
