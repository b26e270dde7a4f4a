"""Archs, versions and capacity."""

from pathlib import Path

import pytest

from ds_rocm_compat.messages import CompatError
from ds_rocm_compat.system import advice, archs, capacity, toolchain
from ds_rocm_compat.system.stack import untested


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gfx942;gfx1100", ("gfx1100", "gfx942")),
        (" GFX1100, gfx942 gfx942;\r\n", ("gfx1100", "gfx942")),
        ('"gfx90a"', ("gfx90a",)),
        ("gfx942:xnack-:sramecc+", ("gfx942:sramecc+:xnack-",)),
        ("gfx942:xnack-,gfx942", ("gfx942",)),
        ("gfx11-generic", ("gfx11-generic",)),
        ("", ()),
    ],
)
def test_arch_lists(text, expected):
    assert archs.parse(text, "X") == expected


@pytest.mark.parametrize(
    "text",
    ["sm_80", "8.0", "gfx", "gfx11000", "mi300", "gfx942:fast", "gfx942$(id)", "x" * 10**6],
    ids=lambda text: text[:12],
)
def test_nonsense_archs_are_refused(text):
    with pytest.raises(CompatError, match="^GPU_ARCHS has .{,45}which is not an AMD GPU arch"):
        archs.parse(text, "GPU_ARCHS")


@pytest.mark.parametrize(
    ("files", "jobs"),
    [
        ({}, 64),
        ({"proc/meminfo": "MemAvailable:    5300000 kB"}, 5),
        (
            {
                "proc/self/cgroup": "0::/job/step",
                "sys/fs/cgroup/job/cpu.max": "250000 100000",
                "sys/fs/cgroup/job/step/cpu.max": "max 100000",
            },
            3,
        ),
        ({"proc/self/cgroup": "0::/", "sys/fs/cgroup/memory.max": str(2**29)}, 1),
        ({"proc/self/cgroup": "4:memory:/slurm", "sys/fs/cgroup/memory/slurm/memory.limit_in_bytes": str(2**32)}, 4),
    ],
)
def test_the_job_count_follows_what_this_process_may_use(files, jobs, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64))
    monkeypatch.delenv("MAX_JOBS", raising=False)
    assert capacity.job_count(tmp_path) == jobs
    monkeypatch.setenv("MAX_JOBS", " 7 ")
    assert capacity.job_count(tmp_path) == 7
    monkeypatch.setenv("MAX_JOBS", "-1")
    with pytest.raises(CompatError, match="MAX_JOBS"):
        capacity.job_count(tmp_path)


def test_newer_versions_and_other_archs_are_called_untested():
    assert untested({"DeepSpeed": "0.20.4+abc", "torch": "2.9.1+rocm6.3", "ROCm": "6.0"}, ["gfx942:xnack-"]) == []
    versions = {"DeepSpeed": "0.21.0", "torch": "2.17.0", "ROCm": "10.2"}
    assert untested(versions, ["gfx908"]) == ["DeepSpeed 0.21.0", "torch 2.17.0", "ROCm 10.2", "gfx908"]


@pytest.mark.parametrize(
    ("built", "gpu", "runs"),
    [
        ("gfx942", "gfx942:sramecc+:xnack-", True),
        ("gfx942:xnack-", "gfx942:sramecc+:xnack-", True),
        ("gfx942:xnack+", "gfx942:sramecc+:xnack-", False),
        ("gfx1100", "gfx1101", False),
        ("gfx11-generic", "gfx1151", True),
        ("gfx9-generic", "gfx90a", False),
    ],
)
def test_which_code_runs_on_a_gpu(built, gpu, runs):
    assert archs.covers([built], [gpu]) == runs


@pytest.mark.parametrize(
    ("manager", "root", "cure"),
    [
        ("apt", "/opt/rocm", "apt install hipblas-dev`"),
        ("apt", "/opt/rocm/core-10.1", "apt install amdrocm-core-sdk`"),
        ("apt", "/usr", "apt install libhipblas-dev`"),
        ("dnf", "/usr", "dnf install hipblas-devel`"),
        ("pacman", "/opt/rocm", "pacman -S hipblas`"),
        ("apt", "/nix/store/abc-clr", "Add hipblas to this environment"),
        ("apt", "/venv/site-packages/_rocm_sdk_core", "rocm-sdk init"),
    ],
)
def test_cures_fit_the_kind_of_install(manager, root, cure, monkeypatch):
    monkeypatch.setattr("os.path.exists", lambda path: path == f"/usr/bin/{manager}")
    assert cure in advice.for_headers(["hipblas"], Path(root))


def test_rocm_7_13_is_not_taken_for_7_1(tmp_path, monkeypatch):
    for minor in (1, 13, 2):
        for name, text in {
            "bin/hipcc": "",
            "include/hip/hip_version.h": f"#define HIP_VERSION_MAJOR 7\n#define HIP_VERSION_MINOR {minor}\n"
            "#define HIP_VERSION_PATCH 0",
        }.items():
            (path := tmp_path / f"rocm-7.{minor}.0" / name).parent.mkdir(parents=True)
            path.write_text(text)
    monkeypatch.setattr(toolchain, "INSTALL_ROOT", tmp_path)
    monkeypatch.setenv("PATH", "")
    assert [toolchain.find_rocm(hip).release for hip in ("7.13.2611-dd7f957", "7.1.25424", "7.2.0")] == [
        "7.13",
        "7.1",
        "7.2",
    ]


def test_rocm_10_is_found_and_named(tmp_path, monkeypatch):
    root = tmp_path / "rocm/core-10.1"
    header = "".join(f"#define HIP_VERSION_{part}\n" for part in ("MAJOR 7", "MINOR 16", "PATCH 0"))
    for name, text in {"bin/amdclang++": "", "include/hip/hip_version.h": header, ".info/version": "10.1.0\n"}.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(text)
    monkeypatch.setattr(toolchain, "INSTALL_ROOT", tmp_path)
    monkeypatch.setenv("PATH", "")
    assert toolchain.find_rocm("7.16.26315").release == "10.1"
    (root / ".info/version").unlink()
    assert toolchain.find_rocm("7.16.26315").release == "with HIP 7.16"
