"""Every fix, as data. The build, the `fixes` command, docs/fixes.md and the tests all read this list."""

from __future__ import annotations

from dataclasses import dataclass

from ..ops import CORE, INFERENCE, MAIN_OPS
from .edits import Edit, Flags, Patch, Replace, Rewrite, Translate
from .op import Op

KERNELS = "ds_rocm_compat/kernels.hip"
TRAINING_LAYERS = ("transformer", "stochastic_transformer")
GPU_OPS = ("every GPU op",)
ISSUES = "https://github.com/deepspeedai/DeepSpeed/issues"


@dataclass(frozen=True)
class Fix:
    id: str
    summary: str
    symptom: str  # what users get without it
    ops: tuple[str, ...]
    edits: tuple[Edit, ...] = ()  # none: the fix is in Python, and applies on every ROCm torch
    upstream: str = ""

    def concerns(self, op: Op) -> bool:
        return op.name in self.ops or (op.on_gpu and not op.is_ours and self.ops == GPU_OPS)


FIXES = (
    Fix(
        "rocm-builder",
        "Builds from a private copy of the sources, for the right GPUs, and asks no CUDA questions",
        "`CUDA_HOME does not exist`, `cannot find -lcurand`, `not supported on ROCm`, or code for the wrong GPU",
        GPU_OPS,
    ),
    Fix(
        "compat-header",
        "Turns bf16 on, with the operators and conversions that HIP lacks; a launch that fails raises",
        "`undeclared identifier '__ll2bfloat16_rn'`, `multiple definition of ...`, or uninitialised output",
        GPU_OPS,
        (Flags(("-DBF16_AVAILABLE", "-include", "ds_rocm_compat/compat.h")),),
        f"{ISSUES}/7843",
    ),
    Fix(
        "warp-32",
        "Uses a logical warp of 32 on every arch, in host and device code",
        "`Tile size is either not a power of 2 or greater than the wavefront size`, or overrun shared memory",
        GPU_OPS,
        (
            Flags(("-DROCM_WAVEFRONT_SIZE=32",)),
            Rewrite(
                r"(constexpr int hw_warp_size =) 64;",
                r"\1 32;",
                leftover=r"hw_warp_size = (?!32;|ROCM_WAVEFRONT_SIZE;).*",
            ),
        ),
        f"{ISSUES}/5474",
    ),
    Fix(
        "hipblas-calls",
        "Takes the hipBLAS branch where the sources pass hipBLAS types to rocBLAS",
        "`cannot convert 'hipblasHandle_t' to 'rocblas_handle'`",
        GPU_OPS,
        (
            Rewrite("__HIP_PLATFORM_HCC__", "__HIP_PLATFORM_AMD__"),
            Rewrite(r"#ifdef __HIP_PLATFORM_AMD__(?=\n[^#]*\brocblas_)", "#if 0"),
            Rewrite(r"CUDA_R_32F(?=,\s+(algo|CUBLAS_GEMM_DEFAULT\w*)\))", "HIPBLAS_COMPUTE_32F"),
            Rewrite(r"CUBLAS_GEMM_ALGO\d+_TENSOR_OP", "HIPBLAS_GEMM_DEFAULT"),  # hipBLAS has no other
        ),
        f"{ISSUES}/5474",
    ),
    Fix(
        "hipblas-link",
        "Links hipBLAS",
        "`undefined symbol: hipblasDestroy`",
        (*MAIN_OPS, *TRAINING_LAYERS, "fp_quantizer"),
        (Flags(link=("-Wl,--no-as-needed", "-lhipblas")),),
    ),
    Fix(
        "hiprand-link",
        "Links hipRAND",
        "`undefined symbol: hiprandCreateGenerator`",
        (*TRAINING_LAYERS, "fp_quantizer"),
        (Flags(link=("-lhiprand",)),),
    ),
    Fix(
        "hipify-names",
        "Translates the CUDA names that an older torch's hipify lacks",
        "`'cublasGemmAlgo_t' has not been declared`, `'cuda_bf16.h' file not found`",
        GPU_OPS,
        (
            Translate("cublasGemmAlgo_t", "hipblasGemmAlgo_t"),
            Translate("cuda_bf16.h", "hip/hip_bf16.h"),
            Translate("__nv_bfloat16", "__hip_bfloat16"),
            Translate("__nv_bfloat162", "__hip_bfloat162"),
        ),
    ),
    Fix(
        "bf16-rounding",
        "Converts between integers and bf16 as NVIDIA does: one rounding, and saturation",
        "some integers convert to the wrong bf16",
        GPU_OPS,
        (
            Rewrite(
                r"#ifdef __HIP_PLATFORM_AMD__(?=\n[^#]*bfloat16[^#]*#else\n[^#]*bfloat16\w*_rn\()",
                "#if 0",
                "conversion_utils.h",
            ),
        ),
    ),
    Fix(
        "half-infinities",
        "Makes the half-precision infinities from their bits",
        "fp16 minima and maxima start from +31744 and +64512, so that quantize returns zeros",
        GPU_OPS,
        (
            Rewrite(
                r"constexpr __(?:nv_|hip_)?(half|bfloat16)_raw (\w+) = \{(0x\w{4})\};",
                r"const auto \2 = ds_rocm_compat::\1_from_bits(\3);",
                "reduction_utils.h",
                leftover=r"__(half|nv_bfloat16|hip_bfloat16)_raw\b.*",
            ),
            Rewrite(
                r"__half2\{_Float16_2\{(0x[7F]C00), \1\}\}",
                r"__half2half2(ds_rocm_compat::half_from_bits(\1))",
                "reduction_utils.h",
                leftover=r"(?m)^[^/\n]*_Float16_2\W*0x(?!0000).*",
            ),
        ),
    ),
    Fix(
        "short-block-reduction",
        "Reduces over the threads that exist when a block is smaller than a warp",
        "layer norm, RMS norm and quantize return garbage at widths 136 to 512",
        (*MAIN_OPS, "quantizer"),
        (Patch("short-block-reduction"),),
    ),
    Fix(
        "rms-norm-scale",
        "Keeps RMS norm's scale in fp32",
        "RMS norm loses precision in fp16 when activations are large",
        MAIN_OPS,
        (
            Rewrite(r"const T denom = conversion::to<T>\((.*)\);", r"const float denom = \1;", "rms_norm*.cu"),
            Rewrite(
                r"(iteration_buffer\[j\]) \*= denom;",
                r"\1 = conversion::to<T>(conversion::to<float>(\1) * denom);",
                "rms_norm*.cu",
                leftover=r"T denom\b.*|\*= denom\b",
            ),
        ),
    ),
    Fix(
        "inference-entry-points",
        "Checks every argument, serves the shapes that upstream's kernels get wrong, and grows the KV cache",
        "wrong results or a crash for narrow or wide norms, long texts, a larger batch, rotary embedding and more",
        (INFERENCE,),
        (
            Patch("inference-entry-points"),
            Replace(("softmax.cu", "transform.cu", "apply_rotary_pos_emb.cu", "dequantize.cu"), (KERNELS,)),
        ),
    ),
    Fix(
        "core-entry-points",
        "Checks every argument, and serves the shapes that upstream's kernels get wrong",
        "wrong results for narrow or very wide norms, odd widths and batched products that are not square",
        (CORE,),
        (Patch("core-entry-points"), Replace((), (KERNELS,))),
    ),
    Fix(
        "gated-template",
        "Declares the gated activations' template for the device, as its specialisations are",
        "`no function template matches function template specialization 'gated_act_fn'`",
        (CORE,),
        (Rewrite(r"(?m)^float gated_act_fn\(", "DS_D_INLINE float gated_act_fn("),),
    ),
    Fix(
        "fp6-refusal",
        "Makes the two FP6 functions raise, so that the rest builds",
        "`invalid input constraint 'l' in asm`, or FP6 kernels that do nothing",
        (CORE,),
        (
            Rewrite(r'#include "(cuda_)?linear_kernels.h"', '#include "ds_rocm_compat/core_ops/fp6.h"', "core_ops.cpp"),
            Replace(("cuda_linear/*",)),
        ),
        f"{ISSUES}/7565",
    ),
    Fix(
        "injected-layers",
        "Replaces blocks only where DeepSpeed's layers equal them, and runs those on the caller's arguments and cache",
        "wrong results for many settings, with padding, beams or threads, and with transformers 4.53 and later",
        (INFERENCE,),
    ),
    Fix(
        "inference-engine",
        "Loads all of a checkpoint, and leaves a model on its GPU with its rotary frequencies and masks",
        "unset weights, and errors that grow with the length of the text",
        (INFERENCE,),
    ),
    Fix(
        "hybrid-engine",
        "Generates with the model's own modules, or by the fused route",
        "NaN under ZeRO-3, wrong beams, and weights that `initialize` has reshaped",
        (INFERENCE,),
    ),
    Fix(
        "llama-residual",
        "Adds Llama's attention output to the residual once, where DeepSpeed 0.15.2 and later add it twice",
        "wrong logits from every model with RMS norm",
        (INFERENCE,),
    ),
    Fix(
        "tensor-data",
        "Rewrites `Tensor.data<T>()` to `data_ptr<T>()`",
        "a log buried in deprecation warnings",
        GPU_OPS,
        (Rewrite(r"\.data<", ".data_ptr<"),),
        f"{ISSUES}/7843",
    ),
    Fix(
        "optimizer-lists",
        "Steps over empty tensors, and refuses mixed dtypes",
        "no parameter is updated when the last one is empty",
        ("fused_adam", "fused_lion"),
        (Patch("optimizer-lists"),),
    ),
    Fix(
        "optimizer-layouts",
        "Pairs a parameter's elements with those of its gradient and state, however each is laid out",
        "wrong steps after resuming in `channels_last`",
        ("fused_adam", "fused_lion"),
        (Patch("optimizer-layouts"),),
    ),
    Fix(
        "lamb-empty-tensor",
        "Steps over an empty tensor",
        "`invalid configuration argument`",
        ("fused_lamb",),
        (Patch("lamb-empty-tensor"),),
    ),
    Fix(
        "quantizer-entry-points",
        "Checks every argument, and serves every dtype and group size",
        "uninitialised codes for large groups or bf16 input; fp32 fake quantization rounds to whole numbers",
        ("quantizer",),
        (Patch("quantizer-entry-points"), Replace(("fake_quantizer.cu",))),
    ),
    Fix(
        "fp-quantizer-bounds",
        "Stays within the tensors, and refuses what the kernels lack",
        "writes past the end unless the groups are a multiple of 8; no output for fp32 or large groups",
        ("fp_quantizer",),
        (
            Patch("fp-quantizer-blocks"),
            Rewrite(r"int tidx = \(blockIdx.*\* vector_size;", r"\g<0>\n    if (tidx >= total_num_elements) return;"),
            Rewrite(
                r"int total_elems = at::numel\(val\);",
                r"\g<0>\n    TORCH_CHECK(val.is_cuda() && val.is_contiguous() && val.element_size() == 2 && "
                r"val.is_floating_point() && group_size > 0 && group_size % 8 == 0 && val.numel() % group_size == 0, "
                r'"fp_quantizer needs contiguous fp16 or bf16 values on the GPU, in groups of a multiple of 8");',
            ),
            Rewrite(
                r"(?s)void (?:selective_)?dequantize\(.*?\)\s*\{",
                r"\g<0>\n    TORCH_CHECK(val_q.is_cuda() && val_q.is_contiguous(), "
                r'"the codes must be contiguous, on the GPU");',
                "fp_quantizer/*quantize.cpp",
            ),
            Rewrite(
                r"int num_indexes = indexes.size\(0\);",
                r"\g<0>\n    TORCH_CHECK(indexes.is_cuda() && indexes.is_contiguous() && indexes.dtype() == at::kInt, "
                r'"the indexes must be contiguous int32 values on the GPU");',
            ),
            # HIP's tiles cannot shuffle 16-bit types.
            Rewrite(
                r"reduce::_block<T, 1, ROp::Max>\(tb, warp, &cur_max\);",
                "float wide_max = conversion::to<float>(cur_max); reduce::_warp<float, ROp::Max>(warp, &wide_max); "
                "cur_max = conversion::to<T>(wide_max);",
            ),
        ),
    ),
    Fix(
        "random-ltd-entry-points",
        "Checks every argument, sorts any number of tokens, and gathers each layer's own mask",
        "a crash beyond 2048 tokens; the first layer's mask in every layer",
        ("random_ltd",),
        (Patch("random-ltd-entry-points"), Replace(("token_sort.cu", "slice_attn_masks.cu"))),
    ),
    Fix(
        "spatial-entry-points",
        "Checks every argument, and serves every dtype, layout and channel count",
        "the process aborts",
        ("spatial_inference",),
        (Patch("spatial-entry-points"),),
    ),
    Fix(
        "gemm-algorithm",
        "Asks hipBLAS for its default algorithm, and raises if a product fails",
        "`!!!! kernel execution error` is printed, and training goes on with uninitialised numbers",
        TRAINING_LAYERS,
        (
            Rewrite(r"(cu|hip)blasGemmAlgo_t\(\w+\.gemm_algos\[\d\]\)", "HIPBLAS_GEMM_DEFAULT"),
            Rewrite(r"if \(test_gemm\) \{", "if (false) {", "context.h"),  # hipBLAS has no other to time
            Rewrite(
                "return EXIT_FAILURE;", 'throw std::runtime_error("a hipBLAS product failed");', "cublas_wrappers.cu"
            ),
        ),
    ),
    Fix(
        "training-layer-limits",
        "Serves odd head counts and every length, and refuses the sizes that the kernels lack",
        "wrong gradients with odd head counts or 512 to 1024 tokens",
        TRAINING_LAYERS,
        (
            Patch("training-layer-limits"),
            Replace((), (KERNELS,)),
            Rewrite(r"hidden_dim > 128 \|\| hidden_dim < 16", r"\g<0> || heads % 2", "transform_kernels.cu"),
            # HIP 6.0 cannot divide halves on the host.
            Rewrite(r"T\(1\.0\) / T\((sqrt\(_hidden_size / _heads\))\)", r"float(1 / \1)"),
        ),
    ),
    Fix(
        "stochastic-barriers",
        "Keeps the barriers that stochastic mode leaves out",
        "warps overwrite each other's partial sums",
        ("stochastic_transformer",),
        (Flags(("-U__STOCHASTIC_MODE__",)),),
    ),
    Fix(
        "lion-sign-mask",
        "Takes the sign alone in the CPU Lion's vector code, whose mask also let exponent bits through",
        "steps of the wrong size",
        ("cpu_lion",),
        (Rewrite(r"(?<=constexpr float neg1 = )-1\.0f", "-0.0f", "cpu_lion.h"),),
    ),
    Fix(
        "adagrad-weight-decay",
        "Steps the CPU Adagrad along the gradient that includes the weight decay",
        "weight decay shrinks the steps, and not the weights",
        ("cpu_adagrad",),
        (
            Rewrite(r"(?s)float momentum = .*?(?=variance \+=)", r"\g<0>momentum = grad; ", "cpu_adagrad.cpp"),
            Rewrite(
                r"(?s)AVX_Data momentum_4.*?(?=simd_sqrt)",
                r"\g<0>for (int j = 0; j < span; j++) momentum_4[j] = grad_4[j]; ",
                "cpu_adagrad.h",
            ),
        ),
    ),
    Fix(
        "strided-parameters",
        "Writes the CPU ops' results back where they worked on a contiguous copy",
        "a transposed or channels-last tensor never changes",
        ("cpu_adam", "cpu_adagrad", "cpu_lion", "reflow_cpu_adam", "reflow_cpu_lion", "async_io"),
        (
            Rewrite(
                r"(?s)auto (params|half_params|exp_avg|exp_avg_sq|dst|dest)_c = (\w+)\.contiguous\(\);"
                r"(?!.*\.is_same\(\1_c\))",
                r"\g<0> std::shared_ptr<void> \1_on_return(nullptr, [&](void*) { "
                r"if (!\2.is_same(\1_c)) \2.detach().copy_(\1_c.detach()); });",
                "*.cpp",
            ),
            Rewrite(
                r"void (io_op_desc_t::fini|cpu_op_desc_t::finish)\(\)\s*\{",
                r"\g<0> if (_read_op && !_cpu_buffer.is_same(_contiguous_buffer)) "
                r"_cpu_buffer.copy_(_contiguous_buffer);",
            ),
        ),
    ),
    Fix(
        "locked-tensor-size",
        "Sizes a page-locked tensor in elements, not in bytes",
        "`new_cpu_locked_tensor` returns a tensor that is longer than its memory",
        ("async_io",),
        (Rewrite(r"(from_blob\(pinned_buffer, [^,]*)num_bytes", r"\1num_elem", "deepspeed_pin_tensor.cpp"),),
    ),
    Fix(
        "inductor-without-gpu",
        "Lets torch's inductor be imported where there is no GPU",
        "`No HIP GPUs are available` from `import deepspeed`, or from `torch.compile` on the CPU",
        (),
    ),
    Fix(
        "elastic-imports",
        "Restores two names of torch's that DeepSpeed 0.14.0 to 0.14.3 import, and torch 2.4 dropped",
        "`cannot import name 'log'` or `'_get_socket_with_port'` from `import deepspeed`",
        (),
    ),
    Fix(
        "norm-launch-bounds",
        "Tells clang the block size of the residual layer norm, for which it would assume 1024 threads",
        "wide rows spill registers to memory on gfx942",
        MAIN_OPS,
        (Rewrite(r"void (?=fused_residual_ln\()", "void __launch_bounds__(maxThreads) ", "layer_norm*.cu"),),
    ),
    Fix(
        "lean-binding",
        "Compiles the binding with fewer of torch's headers",
        "a build that takes twice as long",
        (*MAIN_OPS, "fused_adam", "fused_lamb", "fused_lion", "ragged_ops", "spatial_inference"),
        (Rewrite("#include <torch/extension.h>", '#include "ds_rocm_compat/torch_lite.h"'),),
    ),
    Fix(
        "unreached-code",
        "Leaves out the wrappers and the narrow norm kernels that our entry points never call",
        "a longer build",
        MAIN_OPS,
        (
            Replace(("bias_activation.cpp", "layer_norm.cpp", "rms_norm.cpp", "gated_activation_kernels.cpp")),
            Rewrite(
                r"LAUNCH_\w+\(1, \d+, maxThreads\);",
                'throw std::logic_error("no kernel for this width");',
                "*_norm*.cu",
            ),
        ),
    ),
)
