"""What `accelerate`, `init_inference` and the hybrid engine do to a model."""

from . import moved

moved.register()
