"""The only code that touches DeepSpeed's and torch's own classes."""
