"""For the scripts that measure the GPU's memory."""

import torch


@torch.no_grad()
def peak_of(function, *arguments, **settings):
    """The most bytes that one call holds, beyond those held before it."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    function(*arguments, **settings)
    return torch.cuda.max_memory_allocated() - before
