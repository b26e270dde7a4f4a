"""Writes a plan's sources to a private folder, translated to HIP."""

from __future__ import annotations

import contextlib
import io
import tempfile
import threading
from pathlib import Path

from .plan import Plan

_HIPIFY_LOCK = threading.Lock()  # it keeps its results in a global


def stage(plan: Plan, folder: Path) -> None:
    files = plan.draft.files
    if plan.op.on_gpu and not plan.op.is_ours:
        with _HIPIFY_LOCK:
            files = _hipify(files, folder)
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8")


def _hipify(files: dict[str, str], folder: Path) -> dict[str, str]:
    """hipify renames files and folders, and loses track of includes. Under numbered names it finds none to follow."""
    from torch.utils.hipify.hipify_python import HIPIFY_C_BREADCRUMB, hipify

    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        numbered = {name: Path(scratch, f"{index}{Path(name).suffix}") for index, name in enumerate(files)}
        for name, path in numbered.items():
            path.write_text(files[name], encoding="utf-8")
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as complaints:
            results = hipify(
                project_directory=scratch,
                output_directory=scratch,
                includes=(),
                extra_files=list(map(str, numbered.values())),
                is_pytorch_extension=True,
                hipify_extra_files_only=True,
                show_progress=False,
            )
        if "Failed to save" in complaints.getvalue():  # it would go on with the CUDA text
            raise OSError(complaints.getvalue())
        outputs = {name: Path(results.pop(str(path)).hipified_path or path) for name, path in numbered.items()}
        return {
            name: path.read_text(encoding="utf-8").removeprefix(HIPIFY_C_BREADCRUMB) for name, path in outputs.items()
        }
