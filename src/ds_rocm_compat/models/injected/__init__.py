"""DeepSpeed's layers, for models off the fused route. This gets fixes, and no features."""
