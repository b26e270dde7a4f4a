"""Makes DeepSpeed's compiled ops work on AMD GPUs. Importing it arms the hook; nothing else is needed."""

from . import hook

hook.arm()
