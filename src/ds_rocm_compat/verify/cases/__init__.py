"""Each check calls one exported function, and compares it with a reference in plain PyTorch."""
