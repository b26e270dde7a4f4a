"""Makes DeepSpeed's compiled ops work on AMD GPUs. Importing it arms the hook; nothing else is needed."""

from . import hook

TYPE_CHECKING = False  # importing `typing` would slow the start of every interpreter
if TYPE_CHECKING:
    import torch

    from .models.report import Report


def accelerate(model: "torch.nn.Module", weights: "str | None" = None) -> "Report":
    """Gives a transformers model, or a module that holds some, the fused route. It needs no DeepSpeed.

    The model is changed in place, and keeps its weights, dtype and device. On a CUDA or CPU torch, nothing changes.
    The result says what runs on the kernels, or why not:

        report = ds_rocm_compat.accelerate(model.cuda().eval())
        print(report)  # LlamaModel takes the fused route

    With `weights="int8"` or `"int4"`, it also quantizes the model's linear layers, and moves the model to the GPU.
    """
    from .models import acceleration

    return acceleration.accelerate(model, weights)


hook.arm()
