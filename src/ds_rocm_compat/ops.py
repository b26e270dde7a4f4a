"""The ops that are on by default, and the one that is ours."""

INFERENCE, CORE = "transformer_inference", "inference_core_ops"
FUSED = "fused_decoder"
MAIN_OPS = (INFERENCE, CORE)
DEFAULT_OPS = (*MAIN_OPS, FUSED)
# Whoever builds an op ahead of time wants `init_inference` to need no compiler.
COMPANIONS = {INFERENCE: FUSED}
