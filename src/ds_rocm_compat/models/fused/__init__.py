"""The fused route: our kernels take a call through all of a model's layers. It uses nothing of DeepSpeed's."""

from .bound import is_enabled
from .families import family_of
from .forward import FusedForward, bodies_in, is_serving
from .route import fuse

__all__ = ["FusedForward", "bodies_in", "family_of", "fuse", "is_enabled", "is_serving"]
