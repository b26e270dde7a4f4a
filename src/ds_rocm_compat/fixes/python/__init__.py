"""Fixes to the Python of DeepSpeed and torch. hook.py lists them."""
