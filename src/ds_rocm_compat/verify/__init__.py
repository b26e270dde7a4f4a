"""Runs the ops' kernels against plain PyTorch. The tests run the same cases."""
