"""Every fix to DeepSpeed's sources, in the order that they apply."""

from . import building, inference, speed, training

FIXES = (*building.FIXES, *inference.FIXES, *training.FIXES, *speed.FIXES)
