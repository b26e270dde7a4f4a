// Random bits for the stochastic rounding of fp_quantizer, so that it needs no hipRAND.
#pragma once

#include <cstdint>

namespace ds_rocm_compat {

// SplitMix64, with a start of its own for each thread of each call.
class RoundingNoise {
public:
    __device__ void start(uint64_t seed, uint64_t thread, uint64_t call) { state_ = mixed(mixed(mixed(seed) + call) + thread); }
    __device__ uint32_t next() { return mixed(state_ += 0x9E3779B97F4A7C15); }

private:
    __device__ static uint64_t mixed(uint64_t bits)
    {
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9;
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB;
        return bits ^ bits >> 31;
    }

    uint64_t state_;
};

}  // namespace ds_rocm_compat
