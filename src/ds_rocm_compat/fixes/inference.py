"""Fixes to the ops for inference and for quantization."""

from ..ops import CORE, INFERENCE, MAIN_OPS
from .edits import Patch, Replace, Rewrite, Shim
from .fix import ROW_KERNELS, Fix

FIXES = (
    Fix(
        "rms-norm-scale",
        "Keeps RMS norm's scale in fp32",
        "RMS norm loses precision in fp16 when activations are large",
        MAIN_OPS,
        [Rewrite("rms-norm-scale")],
        case="rms_norm_rounds_twice_at_most",
    ),
    Fix(
        "inference-entry-points",
        "Checks every argument, serves the shapes that upstream's kernels get wrong, and grows the KV cache",
        "wrong results or a crash for narrow or wide norms, long texts, a larger batch, rotary embedding and more",
        (INFERENCE,),
        [
            Shim(INFERENCE, "inference/csrc/pt_binding.cpp"),
            Patch("inference-entry-points"),
            Replace(("softmax.cu", "transform.cu", "apply_rotary_pos_emb.cu", "dequantize.cu"), ROW_KERNELS),
        ],
        case="bias_residual",
    ),
    Fix(
        "core-entry-points",
        "Checks every argument, and serves the shapes that upstream's kernels get wrong",
        "wrong results for narrow or very wide norms, odd widths and batched products that are not square",
        (CORE,),
        [Shim(CORE, "core_ops/core_ops.cpp"), Replace((), ROW_KERNELS)],
        case="blas_4d_matmul",
    ),
    Fix(
        "gated-template",
        "Declares the gated activations' template for the device, as its specialisations are",
        "`no function template matches function template specialization 'gated_act_fn'`",
        (CORE,),
        [Rewrite("gated-template")],
    ),
    Fix(
        "fp6-refusal",
        "Makes the two FP6 functions raise, so that the rest builds",
        "`invalid input constraint 'l' in asm`, or FP6 kernels that do nothing",
        (CORE,),
        [Rewrite("fp6-refusal"), Replace(("cuda_linear/*",))],
        issue=7565,
    ),
    Fix(
        "quantizer-entry-points",
        "Checks every argument, and serves every dtype and group size",
        "uninitialised codes for large groups or bf16 input; fp32 fake quantization rounds to whole numbers",
        ("quantizer",),
        [Shim("quantizer", "quantization/pt_binding.cpp"), Replace(("fake_quantizer.cu",))],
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
        "spatial-entry-points",
        "Checks every argument, and serves every dtype, layout and channel count",
        "the process aborts",
        ("spatial_inference",),
        [Shim("spatial_inference", "spatial/csrc/pt_binding.cpp")],
    ),
)
