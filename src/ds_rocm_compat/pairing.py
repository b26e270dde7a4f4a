"""Which transformers releases DeepSpeed's kernel injection can work with."""

from __future__ import annotations

from .stack import numbers

ADVICE = "Run `pip install transformers==4.40.2`, or pass replace_with_kernel_inject=False."


def injection_fault(block: str, is_decoder: bool, transformers: str) -> str | None:
    """From 4.53 on, decoders pass their arguments and results in ways that we follow for GPT-2 alone."""
    if block == "GPT2Block" or numbers(transformers) < ((4, 53) if is_decoder else (5,)):
        return None
    return f"DeepSpeed's kernel injection into {block} does not work with transformers {transformers}. {ADVICE}"


def llama_fault(deepspeed: str, transformers: str) -> str | None:
    """DeepSpeed before 0.17.3 reads an attribute of Llama's attention that transformers 4.48 removed."""
    if () < numbers(deepspeed) < (0, 17, 3) and numbers(transformers) >= (4, 48):
        return f"DeepSpeed {deepspeed} cannot inject into Llama of transformers {transformers}. {ADVICE}"
    return None
