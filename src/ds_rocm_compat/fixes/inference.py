"""Fixes to the ops for inference and for quantization."""

from ..ops import CORE, EXPERTS, INFERENCE, RAGGED
from .edits import Patch, Replace, Rewrite, Shim
from .fix import Fix, kernels

# By name, so that a file that a later release adds is still built.
INFERENCE_KERNELS = tuple(
    f"{name}.cu"
    for name in "apply_rotary_pos_emb dequantize gelu layer_norm pointwise_ops relu rms_norm softmax transform".split()
)
CORE_SOURCES = ("bias_activations/*", "cuda_layer_norm/*", "cuda_rms_norm/*", "gated_activations/*")
RAGGED_SOURCES = (
    *(f"{name}/*" for name in "atom_builder blocked_flash linear_blocked_kv_rotary moe_gather moe_scatter".split()),
    *("ragged_helpers/*", "top_k_gating/*", "embed.cpp", "logits_gather.cpp"),
)
FIXES = (
    Fix(
        "inference-entry-points",
        "Checks every argument, serves the shapes that upstream's kernels get wrong, and grows the KV cache",
        "wrong results or a crash for narrow or wide norms, long texts, a larger batch, rotary embedding and more",
        (INFERENCE,),
        [
            Shim(INFERENCE, "inference/csrc/pt_binding.cpp"),
            Patch("inference-entry-points"),
            Replace(
                INFERENCE_KERNELS,
                kernels(
                    "gemv/layer attention/layer attention/softmax elementwise/norm elementwise/mix "
                    "rope/rope copy/copy quantize/dequantize"
                ),
            ),
        ],
        case="bias_residual",
    ),
    Fix(
        "core-entry-points",
        "Checks every argument, and serves the shapes that upstream's kernels get wrong",
        "wrong results for narrow or very wide norms, odd widths and batched products that are not square",
        (CORE,),
        [
            Shim(CORE, "core_ops/core_ops.cpp"),
            Replace(CORE_SOURCES, kernels("gemv/layer elementwise/norm elementwise/mix")),
        ],
        case="blas_4d_matmul",
    ),
    Fix(
        "fp6-kernels",
        "Runs the two FP6 functions on our kernels",
        "`invalid input constraint 'l' in asm`, or FP6 kernels that do nothing",
        (CORE,),
        [Rewrite("fp6-kernels"), Replace(("cuda_linear/*",), kernels("gemv/fp6"))],
        issue=7565,
    ),
    Fix(
        "ragged-entry-points",
        "Gives the engine paged attention, and rotary embedding and routing for any size",
        "it needs NVIDIA's flash attention; no output for most head counts and top-k; wrong keys in a large cache",
        (RAGGED,),
        [
            Shim(RAGGED, "ragged_ops/ragged_ops.cpp"),
            Rewrite("engine-attention"),
            Replace(RAGGED_SOURCES, kernels("attention/paged rope/rope moe/routing attention/softmax")),
        ],
    ),
    Fix(
        "experts-entry-points",
        "Runs the experts' products on our kernel, or on torch's",
        "it needs CUTLASS",
        (EXPERTS,),
        [
            Shim(EXPERTS, "cutlass_ops/cutlass_ops.cpp"),
            Replace(("mixed_gemm/*", "moe_gemm/*"), kernels("elementwise/mix moe/gemv")),
        ],
    ),
    Fix(
        "quantizer-entry-points",
        "Checks every argument, and serves every dtype and group size",
        "uninitialised codes for large groups or bf16 input; fp32 fake quantization rounds to whole numbers",
        ("quantizer",),
        [
            Shim("quantizer", "quantization/pt_binding.cpp"),
            Replace(("fake_quantizer.cu",), kernels("quantize/dequantize quantize/quantize")),
        ],
        case="size=16392",
    ),
    Fix(
        "fp-quantizer-bounds",
        "Stays within the tensors, and refuses what the kernels lack",
        "writes past the end unless the groups are a multiple of 8; no output for fp32 or large groups",
        ("fp_quantizer",),
        [Patch("fp-quantizer-blocks"), Rewrite("fp-quantizer-bounds")],
    ),
    Fix(
        "fp-quantizer-zeros",
        "Gives zero and the smallest values codes of their own",
        "a zero comes back as another number, and in FP6 and FP4 it changes its neighbour",
        ("fp_quantizer",),
        [Rewrite("fp-quantizer-zeros")],
    ),
    Fix(
        "spatial-entry-points",
        "Checks every argument, and serves every dtype, layout and channel count",
        "the process aborts",
        ("spatial_inference",),
        [
            Shim("spatial_inference", "spatial/csrc/pt_binding.cpp"),
            Replace(("opt_bias_add.cu",), kernels("elementwise/mix")),
        ],
    ),
)
