// Layer norm and RMS norm for both inference ops, which declare the same launchers.
#pragma once

#include "call.h"
#include "rows.h"

namespace ds_rocm_compat {

// The tensors of a Norm, already checked. Those that a call lacks are undefined.
struct NormTensors {
    Tensor output, sum_output, input, residual, bias, gamma, beta;
};

// `launch_layer_norm` starts this op's own layer norm kernel, which differs between the two.
template <typename LaunchLayerNorm> void run_norm(const Call& call, const NormTensors& t, float epsilon, LaunchLayerNorm launch_layer_norm)
{
    if (!call.rows()) return;
    // Up to 128, DeepSpeed's kernels overrun the last rows or never launch. Above 16384 they never launch.
    const bool upstream_serves = call.width() > 128 && call.width() <= 16384 && call.vectorises(call.width());
    call.dispatch([&](auto type) {
        using T = decltype(type);
        const Norm<T> n{pointer<T>(t.output), pointer<T>(t.sum_output),
                        pointer<T>(t.input),  pointer<T>(t.residual),
                        pointer<T>(t.bias),   pointer<T>(t.gamma),
                        pointer<T>(t.beta),   epsilon,
                        call.rows(),          call.width()};
        if (!upstream_serves) launch(n, stream());
        else if (n.beta) launch_layer_norm(n);
        else ::launch_rms_norm(n.output, n.sum_output, n.input, n.residual, n.gamma, epsilon, n.rows, n.width, stream());
    });
}

}  // namespace ds_rocm_compat
