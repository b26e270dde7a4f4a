"""A virtual environment on top of a rig torch, with DeepSpeed, transformers and this checkout."""

from __future__ import annotations

from pathlib import Path

from packaging.version import Version

from .registries import deepspeed_wheel
from .rocm_torch import PYTHON, site_packages
from .store import CHECKOUT, call, digest, made, replace_file


def suitable_transformers(deepspeed: str) -> str:
    """A release that this DeepSpeed injects into with no help from us."""
    return "4.40.2" if Version(deepspeed) < Version("0.18") else "4.52.4"


def shared(torch: Path, deepspeed: str, transformers: str, stock: bool) -> Path:
    """The environment that all runs of this stack use."""
    owner = "stock" if stock else digest(str(CHECKOUT))
    packaging = [] if stock else [CHECKOUT / "pyproject.toml", *CHECKOUT.glob("src/*.pth")]
    return made(
        f"environments/{torch.name}-deepspeed-{deepspeed}-transformers-{transformers}-{owner}",
        lambda folder: create(folder, torch, deepspeed, transformers, stock),
        stamp=digest(Path(__file__), *packaging),
    )


def create(folder: Path, torch: Path, deepspeed: str, transformers: str, stock: bool) -> None:
    call(torch / "bin/python", "-m", "venv", "--system-site-packages", "--without-pip", folder)
    for name in ("pip", "pytest"):
        replace_file(folder / "bin" / name, f'#!/bin/sh\nexec "${{0%/*}}/python" -m {name} "$@"\n', 0o755)
    (folder / "bin/ninja").symlink_to(torch / "bin/ninja")
    install = (folder / "bin/pip", "install", "--no-deps", "--no-build-isolation")
    if deepspeed != "none":
        call(*install, deepspeed_wheel(deepspeed))
        if Version(deepspeed) < Version("0.11.2"):
            call(*install, "pydantic<2")
    if transformers != "none":
        replace_file(site_packages(folder) / "transformers.pth", f"{_transformers(torch, transformers)}\n")
    if not stock:
        call(*install, "--editable", CHECKOUT)


def _transformers(torch: Path, version: str) -> Path:
    def install(folder: Path) -> None:
        numpy = 'numpy<2; python_version < "3.13"'  # it suits every torch here
        call(torch / "bin/python", "-m", "pip", "install", "--target", folder, f"transformers=={version}", numpy)

    python = site_packages(torch).parent.name
    return made(f"pypi/transformers-{version}" + ("" if python == f"python{PYTHON}" else f"-{python}"), install)
