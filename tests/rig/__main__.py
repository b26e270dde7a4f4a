"""The command line of tests/rig/run."""

from __future__ import annotations

import argparse
import os
import re
import sys
from pathlib import Path

from . import environment, pip_rocm, rocm, rocm_torch
from .registries import deepspeed_releases
from .store import RigError, digest


def gpu_list(text: str) -> list[str]:
    gpus = [] if text.strip().lower() == "none" else re.split(r"[,;\s]+", text.strip().lower())
    if not all(re.fullmatch(r"gfx\d{1,2}[\da-f]{2}(:\w+[+-])*", gpu) for gpu in gpus):
        raise argparse.ArgumentTypeError("expected archs such as gfx942,gfx1100, or none")
    return gpus


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("tests/rig/run", description="Run COMMAND on a ROCm stack that needs no AMD GPU.")
    parser.add_argument("--rocm", default="6.3", help="6.0 to 6.4, 7.2, pip's 10.1, or a folder with include/hip")
    parser.add_argument("--torch", default="2.6", help=", ".join(rocm_torch.RELEASES))
    parser.add_argument("--python-version", default=rocm_torch.PYTHON, choices=("3.9", rocm_torch.PYTHON))
    parser.add_argument("--deepspeed", default="newest", help="a release on PyPI, newest or none")
    parser.add_argument("--gpu", default="gfx942", type=gpu_list, help="comma-separated archs, or none")
    parser.add_argument("--transformers", help="a release on PyPI or none; default: one that suits DeepSpeed")
    parser.add_argument("--stock", action="store_true", help="without ds-rocm-compat")
    parser.add_argument("--venv", type=Path, help="use a private environment in this folder, made if it is missing")
    parser.add_argument("command", nargs="+", metavar="COMMAND")
    return parser.parse_args()


def installed_rocm(choice: str) -> tuple[str, dict[str, str], list[str]]:
    """Its name, the variables that lead to it and that torch reports, and its folders for PATH."""
    if choice.strip() == pip_rocm.RELEASE:
        versions = {"DS_ROCM_RIG_TORCH_HIP": pip_rocm.HIP_VERSION, "DS_ROCM_RIG_TORCH_ROCM": f"{pip_rocm.RELEASE}.0"}
        packages = pip_rocm.assemble()
        return packages.name, {"PYTHONPATH": str(packages), **versions}, []
    found = rocm.assemble(choice)
    variables = {"ROCM_PATH": str(found.root), "DS_ROCM_RIG_TORCH_HIP": found.hip_version}
    return found.root.name, variables, [str(found.root / "bin")]


def stack_variables(options: argparse.Namespace) -> dict[str, str]:
    deepspeed = deepspeed_releases()[0] if options.deepspeed == "newest" else options.deepspeed
    if not re.fullmatch(r"none|\d+(\.\d+)+", deepspeed):
        raise RigError("--deepspeed takes a release such as 0.18.6, newest or none")
    transformers = options.transformers or (
        "none" if deepspeed == "none" else environment.suitable_transformers(deepspeed)
    )
    rocm_name, rocm_variables, programs = installed_rocm(options.rocm)
    recipe = (rocm_torch.prepare(options.torch, options.python_version), deepspeed, transformers, options.stock)
    venv = options.venv.absolute() if options.venv else environment.shared(*recipe)
    if not (venv / "pyvenv.cfg").exists():
        environment.create(venv, *recipe)
    gpus = ",".join(options.gpu)
    defaults = {
        **rocm_variables,
        "CONDA_PREFIX": str(recipe[0]),  # conda-forge's torch.compile reads it
        "TORCHDYNAMO_DISABLE": "1" if gpus else "0",  # with a GPU, torch.compile needs Triton and its driver
        # torch names its build folders without regard to ROCm, arch or DeepSpeed.
        "TORCH_EXTENSIONS_DIR": str(venv / "torch-extensions" / f"{rocm_name}-{digest(gpus)}"),
    }
    path = os.pathsep.join([str(venv / "bin"), *programs, os.environ.get("PATH", os.defpath)])
    variables = {**defaults, **os.environ, "PATH": path, "DS_ROCM_RIG_GPUS": gpus, "VIRTUAL_ENV": str(venv)}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # torch comes with no bytecode, and would be compiled at each start
    return variables


def main() -> None:
    options = parse_arguments()
    try:
        variables = stack_variables(options)
        os.execvpe(options.command[0], options.command, variables)
    except (RigError, OSError) as error:
        print(f"rig: {error}", file=sys.stderr)
        sys.exit(125)


if __name__ == "__main__":
    main()
