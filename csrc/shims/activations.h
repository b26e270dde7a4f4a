// The activations of the inference-v2 ops, by DeepSpeed's ActivationType.
#pragma once

#include "rows.h"

namespace ds_rocm_compat::v2 {

// DeepSpeed's GELU is the tanh approximation. The last two are ours.
enum Activation { kGelu, kRelu, kSilu, kGatedGelu, kGatedRelu, kGatedSilu, kIdentity, kExactGelu, kGatedExactGelu };

inline kernels::Activation activation_of(const Call& call, int type, bool gated)
{
    using kernels::Activation;
    const bool is_gated = (type >= kGatedGelu && type <= kGatedSilu) || type == kGatedExactGelu;
    call.require(type >= kGelu && type <= kGatedExactGelu && is_gated == gated, "activation ", type, " is not ",
                 gated ? "GEGLU, ReGLU or SiGLU" : "GELU, RELU, SILU or IDENTITY");
    constexpr Activation kBasic[] = {Activation::GeluTanh, Activation::Relu, Activation::Silu};
    return type < kIdentity ? kBasic[type % 3] : type == kIdentity ? Activation::None : Activation::Gelu;
}

}  // namespace ds_rocm_compat::v2
