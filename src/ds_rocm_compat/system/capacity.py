"""How many compilers this process may really run at once."""

from __future__ import annotations

import math
import os
import re
from pathlib import Path

from ..messages import CompatError

JOB_MEMORY = 1 << 30


def job_count(root: Path = Path("/")) -> int:
    if asked := os.environ.get("MAX_JOBS", "").strip():
        if not asked.isdecimal() or int(asked) < 1:
            raise CompatError(f"MAX_JOBS is {asked[:40]!r}. Set it to a whole number of at least 1, or unset it.")
        return int(asked)
    limits = [len(os.sched_getaffinity(0))]
    limits += [
        int(free) * 1024 // JOB_MEMORY for free in re.findall(r"MemAvailable: +(\d+)", _read(root / "proc/meminfo"))
    ]
    for group in _control_groups(root):  # containers and Slurm jobs; version 2's files, then version 1's
        cpu = _read(group / "cpu.max") or _read(group / "cpu.cfs_quota_us") + _read(group / "cpu.cfs_period_us")
        if quota := re.match(r"(\d+)\s+(\d+)", cpu):
            limits.append(math.ceil(int(quota[1]) / int(quota[2])))
        if memory := re.match(r"\d+", _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")):
            limits.append(int(memory[0]) // JOB_MEMORY)
    return max(1, min(limits))


def _control_groups(root: Path) -> list[Path]:
    """This process's groups and their parents, whose limits hold too."""
    groups = []
    for controllers, path in re.findall(r"(?m)^\d+:(.*?):/(.*)$", _read(root / "proc/self/cgroup")):
        groups += [root / "sys/fs/cgroup" / controllers / part for part in (Path(path), *Path(path).parents)]
    return groups


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
