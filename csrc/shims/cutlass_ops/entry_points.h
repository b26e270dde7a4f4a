// Included just before cutlass_ops.cpp defines its module. None of DeepSpeed's code is left: it all needs CUTLASS.
#pragma once

#include "../../kernels/moe/moe.h"
#include "../activations.h"

namespace ds_rocm_compat::experts {

// Up to here, the matrix cores can multiply every row by every expert in about the time that reading the weights takes.
constexpr int64_t kMostRowsWithAll = 256;
// For each expert, on average. Above it our kernel would read the weights too often, and one wait for the GPU costs less.
constexpr int64_t kMostRowsByKernel = 8;

// The rows are sorted by expert, and `ends` says where each expert's end. The weights are [experts, inputs, outputs].
inline void moe_gemm(Tensor& output, Tensor& input, Tensor& weights, std::optional<Tensor>& biases, Tensor& ends, int activation_type)
{
    const Call call("moe_gemm", input);
    call.require(input.scalar_type() != at::kFloat, "it serves float16 and bfloat16");
    call.require(input.dim() == 2 && weights.dim() == 3 && weights.numel() && weights.size(1) == call.width(), "weights of shape ",
                 weights.sizes(), " do not fit an input of shape ", input.sizes());
    const int64_t experts = weights.size(0), outputs = weights.size(2), rows = call.rows();
    call.require(ends.numel() == experts, "total_rows_before_expert must have ", experts, " elements");
    const kernels::Activation activation = v2::activation_of(call, activation_type, false);
    const Tensor x = call.input(), result = call.shaped(output, "output", {rows, outputs}),
                 matrices = call.aligned(call.check(weights, "weights"));
    const Tensor added = biases ? call.vector(*biases, "biases", experts * outputs) : Tensor();
    const Tensor bounds = call.check(ends, "total_rows_before_expert", at::kLong).contiguous();
    if (!rows) return;
    kernels::Product p{{call.type()}, int(rows), x.data_ptr(), nullptr, false, array(result)};
    p.linear.parts[0] = {matrices.data_ptr(), pointer<void>(added), int(outputs)};
    p.linear.inputs = call.width(), p.linear.activation = activation;
    const bool fits_kernel = outputs % 8 == 0;
    if (rows <= kMostRowsWithAll && (rows > experts || !fits_kernel)) {
        pick_by_experts(p, data(at::bmm(x.expand({experts, -1, -1}), matrices)), pointer<int64_t>(bounds), experts, stream());
    } else if (rows <= kMostRowsByKernel * experts && fits_kernel) {
        multiply_by_experts(p, pointer<int64_t>(bounds), experts, stream());
    } else {
        const Tensor on_host = bounds.cpu();
        for (int64_t expert = 0, first = 0; expert < experts; first = pointer<int64_t>(on_host)[expert++]) {
            const int64_t end = pointer<int64_t>(on_host)[expert];
            call.require(first <= end && end <= rows, "total_rows_before_expert must rise, and stay within the ", rows, " rows");
            if (first == end) continue;
            Tensor part = result.slice(0, first, end);
            at::mm_out(part, x.slice(0, first, end), matrices.select(0, expert));
            activate_in_place(part, biases ? added.view({experts, outputs}).select(0, expert) : added, activation);
        }
    }
    write_back(output, result);
}

[[noreturn]] inline void refuse(const std::string& function)
{
    throw std::runtime_error(function +
                             ": its int4 and int8 weights are laid out for NVIDIA's CUTLASS, and the engine never calls it. "
                             "For small weights, use quantization_mode='wf6af16'.");
}

inline void mixed_gemm(pybind11::args, pybind11::kwargs) { refuse("mixed_gemm"); }
inline void mixed_moe_gemm(pybind11::args, pybind11::kwargs) { refuse("mixed_moe_gemm"); }

}  // namespace ds_rocm_compat::experts

#define mixed_gemm ds_rocm_compat::experts::mixed_gemm  // 8c58b7
#define mixed_moe_gemm ds_rocm_compat::experts::mixed_moe_gemm  // 9185e5
#define moe_gemm ds_rocm_compat::experts::moe_gemm  // d779af ac6f41
