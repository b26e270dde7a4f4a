"""Gives a model's linear layers weights of 8 or 4 bits: by rounding them, or from another library's format."""

from .quantizing import activation_dtype, quantize, require_quantizable
from .repacking import foreign_models, has_foreign_layers, repack_checkpoint, repack_model
from .saving import quantized_layers

__all__ = [
    "activation_dtype",
    "foreign_models",
    "has_foreign_layers",
    "quantize",
    "quantized_layers",
    "repack_checkpoint",
    "repack_model",
    "require_quantizable",
]
