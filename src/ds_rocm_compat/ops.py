"""All that we know of each op. One that a later DeepSpeed adds is built like any other, with no fix of its own."""

from __future__ import annotations

from dataclasses import dataclass

INFERENCE, CORE, FUSED = "transformer_inference", "inference_core_ops", "fused_decoder"
INTEGERS = "integer_weights"
RAGGED, EXPERTS = "ragged_device_ops", "cutlass_ops"
MAIN_OPS = (INFERENCE, CORE)
DEFAULT_OPS = (*MAIN_OPS, FUSED)


@dataclass(frozen=True)
class OpFacts:
    cases: str = ""  # modules of verify/cases/
    links: str = ""  # ROCm's libraries, beyond HIP
    lean: bool = False  # its binding compiles with shims/torch_lite.h
    links_dskernels: bool = False  # NVIDIA's, which our kernels stand in for
    on_gpu: bool = True
    needs: str = ""  # a key of NEEDS in builders/support.py
    unsupported: str = ""  # the reason
    left_to_deepspeed: bool = False
    own_sources: str = ""  # in csrc/, of an op that is not DeepSpeed's
    companion: str = ""  # built ahead of time with it, so that `init_inference` needs no compiler


_ON_CPU = OpFacts(on_gpu=False, lean=True)
_FUSED_SOURCES = """decoder/module.cpp kernels/attention/fused.hip kernels/embedding/embedding.hip
    kernels/gemv/fused.hip kernels/gemv/around_blas.hip kernels/sampling/sampling.hip kernels/sampling/next_token.hip"""
OPS = {
    INFERENCE: OpFacts("norms rowwise linear softmax attention refusals", lean=True, companion=FUSED),
    CORE: OpFacts("norms rowwise linear fp6 refusals", lean=True),
    FUSED: OpFacts("decoder sampling next_token", own_sources=_FUSED_SOURCES),
    INTEGERS: OpFacts("integers", own_sources="integer_weights/module.cpp kernels/gemv/integer.hip"),
    RAGGED: OpFacts("ragged paged routing", lean=True, links_dskernels=True),
    EXPERTS: OpFacts("routing", lean=True, links_dskernels=True),
    **dict.fromkeys(("fused_adam", "fused_lamb", "fused_lion"), OpFacts("optimizers", lean=True)),
    **dict.fromkeys(("quantizer", "fp_quantizer"), OpFacts("quantizers", lean=True)),
    **dict.fromkeys(("random_ltd", "spatial_inference", "ragged_ops"), OpFacts("tokens", lean=True)),
    **dict.fromkeys(("transformer", "stochastic_transformer"), OpFacts("training_layer", "hipblas hiprand")),
    **dict.fromkeys("cpu_adagrad cpu_adam cpu_lion reflow_cpu_adam reflow_cpu_lion pin_memory utils".split(), _ON_CPU),
    "async_io": OpFacts(on_gpu=False, lean=True, needs="libaio"),
    "dc": OpFacts(needs="RCCL", left_to_deepspeed=True),  # it has no kernel to fix, and we have no RCCL to test it with
    "custom_collective": OpFacts(unsupported="it signals between GPUs in ways that we cannot verify on AMD's"),
    "evoformer_attn": OpFacts(unsupported="it needs CUTLASS"),
    "fused_glu": OpFacts(unsupported="it needs NVIDIA's WMMA and cp.async instructions"),
    "gds": OpFacts(unsupported="it needs NVIDIA's GPUDirect Storage"),
    "sparse_attn": OpFacts(unsupported="it needs Triton 1.0, which has no AMD back end"),
}


def facts_of(name: str) -> OpFacts:
    return OPS.get(name) or OpFacts(on_gpu="cpu" not in name.split("_"))
