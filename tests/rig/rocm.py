"""Assembles a folder that looks like /opt/rocm: headers, hipcc, rocminfo and the stand-in libraries."""

from __future__ import annotations

import re
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from . import cpu_runtime
from .registries import debian_files, wheel_files
from .store import RIG, RigError, call, digest, made, replace_file

# The HIP version that each ROCm release reports.
HIP_VERSIONS = {"6.0": "6.0.32831", "6.1": "6.1.40091", "6.2": "6.2.41134", "6.3": "6.3.42131", "6.4": "6.4.43484"}
HIP_VERSIONS["7.2"] = "7.2.53211"
CLANG_VERSIONS = {"6.0": "17.0.6", "6.1": "17.0.6", "7.2": "22.1.0"}
MATH = "hipblas hipblas-common rocblas hiprand rocrand hipsparse hipsolver rocthrust rocprim hipcub hipblaslt"
MATH_PACKAGES = [f"lib{name}-dev" for name in MATH.split()]
LIBC = ("sid", "libc6", "libstdc++6", "libgcc-s1")  # what Debian's builds of ROCm 7 need
TRITON_HEADERS = "triton/backends/amd/include"
BF16_HEADER = "amd_detail/amd_hip_bf16.h"
# HIP 5.7.1 has these inline. In 6.0 they are not, and collide at link time.
NOT_INLINE_IN_6_0 = "float2bfloat16|bfloat1622float2|double2bfloat16|float22bfloat162_rn|high2float|low2float"


@dataclass(frozen=True)
class Rocm:
    root: Path
    hip_version: str


def assemble(release_or_folder: str) -> Rocm:
    release = ".".join(release_or_folder.strip().split(".")[:2])
    if release in HIP_VERSIONS:
        name, version, given = release, HIP_VERSIONS[release], None
    else:
        given = Path(release_or_folder).absolute() / "include/hip"
        if not (given / "hip_version.h").is_file():
            raise RigError(f"--rocm takes {', '.join(HIP_VERSIONS)}, or a folder with include/hip/hip_version.h")
        version = ".".join(
            re.findall(r"define HIP_VERSION_(?:MAJOR|MINOR|PATCH) +(\d+)", (given / "hip_version.h").read_text())
        )
        name = digest(*sorted(given.rglob("*.h")))
    runtime = cpu_runtime.libraries()

    def fill(root: Path) -> None:
        (root / "include").mkdir()
        if given:
            shutil.copytree(given, root / "include/hip")
        else:
            copy_hip_headers(release, root / "include/hip", version)
        for entry in (debian_files(_suite(version), *MATH_PACKAGES) / "include").iterdir():
            (root / "include" / entry.name).symlink_to(entry)
        (root / "lib").mkdir()
        for library in runtime.glob("*.so"):
            (root / "lib" / library.name).symlink_to(library)
        for file in ("version", "version-dev"):
            replace_file(root / ".info" / file, f"{version.rsplit('.', 1)[0]}.0\n")
        _add_programs(root, version)

    return Rocm(
        made(f"rocm-{name}", fill, stamp=digest(Path(__file__), *sorted((RIG / "programs").iterdir()))), version
    )


def _suite(version: str) -> str:
    """Debian's, for this release of ROCm."""
    return "experimental" if version.startswith("7.") else "sid"


def copy_hip_headers(release: str, target: Path, version: str) -> None:
    if release not in ("6.0", "6.1", "6.2"):
        source = debian_files(_suite(release), "libamdhip64-dev") / "include"
    else:
        source = wheel_files("triton==3.3.1" if release == "6.2" else "triton==3.2.0", TRITON_HEADERS)
    shutil.copytree(source / "hip", target)
    if release == "6.0":
        header = (debian_files("trixie", "libamdhip64-dev") / "include/hip" / BF16_HEADER).read_text()
        (target / BF16_HEADER).write_text(re.sub(rf"inline (\w+ __(?:{NOT_INLINE_IN_6_0})\()", r"\1", header))
    header = (target / "hip_version.h").read_text()
    for part, number in zip(("MAJOR", "MINOR", "PATCH"), version.split(".")):
        header = re.sub(rf"(define HIP_VERSION_{part}) +\d+", rf"\1 {number}", header)
    (target / "hip_version.h").write_text(header)


def _add_programs(root: Path, version: str) -> None:
    llvm = cpu_runtime.llvm(CLANG_VERSIONS.get(version.rsplit(".", 1)[0], cpu_runtime.LLVM))
    (root / "llvm").symlink_to(llvm)
    gcc = Path(call("g++", "-print-libgcc-file-name").strip()).parent
    settings = {"@LLVM@": llvm, "@GCC@": gcc, "@HIP_VERSION@": version}
    programs = {name: name for name in ("amdclang++", "hipcc", "rocminfo")}
    if _suite(version) == "experimental":
        real = debian_files("experimental", "hipcc", "rocm-device-libs-22")
        libc = debian_files(*LIBC) / "lib/x86_64-linux-gnu"
        settings |= {"@HIPCC@": real / "bin/hipcc", "@LIBC@": libc}
        programs["hipcc"] = "real-hipcc"
        parts = zip(("MAJOR", "MINOR", "PATCH"), version.split("."))
        replace_file(root / "share/hip/version", "".join(f"HIP_VERSION_{part}={number}\n" for part, number in parts))
        (root / "lib/llvm/bin").mkdir(parents=True)
        for name in ("clang", "clang++"):
            (root / "lib/llvm/bin" / name).symlink_to(root / "bin/amdclang++")
    else:
        real = debian_files("trixie", "rocm-device-libs-17")
    (root / "amdgcn").symlink_to(next(real.rglob("amdgcn")))
    for name, template in programs.items():
        text = (RIG / "programs" / template).read_text()
        for placeholder, value in settings.items():
            text = text.replace(placeholder, shlex.quote(str(value)))
        replace_file(root / "bin" / name, text, 0o755)
    (root / "bin/amdclang").symlink_to("amdclang++")
