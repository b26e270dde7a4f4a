"""Fixes to DeepSpeed's inference and hybrid engines."""
