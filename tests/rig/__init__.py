"""Assembles ROCm stacks, and runs their kernels, on a machine with no AMD GPU (docs/testing.md)."""
