"""Fixes to the optimizers, the training layers and the CPU ops."""

from ..ops import OPS
from .edits import Flags, Patch, Replace, Rewrite, Shim
from .fix import Fix, kernels

TRAINING_LAYERS = ("transformer", "stochastic_transformer")
FIXES = (
    Fix(
        "optimizer-lists",
        "Steps over empty tensors, and refuses mixed dtypes",
        "no parameter is updated when the last one is empty",
        ("fused_lion", "fused_adam"),
        [Patch("optimizer-lists")],
        case="(7, 0, 300, 0)",
    ),
    Fix(
        "optimizer-layouts",
        "Pairs a parameter's elements with those of its gradient and state, however each is laid out",
        "wrong steps after resuming in `channels_last`",
        ("fused_adam", "fused_lion"),
        [Patch("optimizer-layouts")],
        case="mixed_layouts",
    ),
    Fix(
        "lamb-empty-tensor",
        "Steps over an empty tensor",
        "`invalid configuration argument`",
        ("fused_lamb",),
        [Patch("lamb-empty-tensor")],
        case="lamb_of_nothing",
    ),
    Fix(
        "random-ltd-entry-points",
        "Checks every argument, sorts any number of tokens, and gathers each layer's own mask",
        "a crash beyond 2048 tokens; the first layer's mask in every layer",
        ("random_ltd",),
        [
            Shim("random_ltd", "random_ltd/pt_binding.cpp"),
            Replace(("token_sort.cu", "slice_attn_masks.cu"), kernels("copy pick sort")),
        ],
        case="mask_gather_bert",
    ),
    Fix(
        "gemm-algorithm",
        "Asks hipBLAS for its default algorithm, and raises if a product fails",
        "`!!!! kernel execution error` is printed, and training goes on with uninitialised numbers",
        TRAINING_LAYERS,
        [Rewrite("gemm-algorithm")],
    ),
    Fix(
        "training-layer-limits",
        "Serves odd head counts and every length, and refuses the sizes that the kernels lack",
        "wrong gradients with odd head counts or 512 to 1024 tokens",
        TRAINING_LAYERS,
        [Patch("training-layer-limits"), Rewrite("training-layer-limits"), Replace((), kernels("softmax"))],
        case="heads=5",
    ),
    Fix(
        "stochastic-barriers",
        "Keeps the barriers that stochastic mode leaves out",
        "warps overwrite each other's partial sums",
        ("stochastic_transformer",),
        [Flags(("-U__STOCHASTIC_MODE__",))],
        case="forward_and_backward",
    ),
    Fix(
        "lion-sign-mask",
        "Takes the sign alone in the CPU Lion's vector code, whose mask also let exponent bits through",
        "steps of the wrong size",
        ("cpu_lion",),
        [Rewrite("lion-sign-mask")],
    ),
    Fix(
        "adagrad-weight-decay",
        "Steps the CPU Adagrad along the gradient that includes the weight decay",
        "weight decay shrinks the steps, and not the weights",
        ("cpu_adagrad",),
        [Rewrite("adagrad-weight-decay")],
    ),
    Fix(
        "strided-parameters",
        "Writes the CPU ops' results back where they worked on a contiguous copy",
        "a transposed or channels-last tensor never changes",
        [name for name, facts in OPS.items() if not facts.on_gpu],
        [Rewrite("strided-parameters")],
    ),
    Fix(
        "locked-tensor-size",
        "Sizes a page-locked tensor in elements, not in bytes",
        "`new_cpu_locked_tensor` returns a tensor that is longer than its memory",
        ("async_io",),
        [Rewrite("locked-tensor-size")],
    ),
    Fix(
        "async-io-alignment",
        "Takes a tensor that is not whole sectors through the page cache",
        "it is not read or written, so ZeRO can lose its steps",
        ("async_io",),
        [Rewrite("async-io-alignment")],
    ),
    Fix(
        "async-io-errors",
        "Ends the process with the cause when a read or a write fails, as on a full disk",
        "offloaded tensors are lost in silence",
        ("async_io",),
        [Patch("async-io-errors")],
    ),
    Fix(
        "async-io-deadlock",
        "Lets the caller's thread free each tensor, and not the one that read or wrote it",
        "a wait for the disk can hang for good",
        ("async_io",),
        [Rewrite("async-io-deadlock")],
    ),
)
