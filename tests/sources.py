"""DeepSpeed's source trees, and copies of this checkout."""

import ast
import re
import shutil
import subprocess
import tarfile

from rig.registries import deepspeed_sdist
from stacks import CHECKOUT


def unpack_deepspeed(version, folder, wanted=lambda name: True):
    with tarfile.open(deepspeed_sdist(version)) as archive:
        # Without the folders: root would restore their owner, and git would refuse them.
        members = [member for member in archive if not member.isdir() and wanted(member.name.partition("/")[2])]
        archive.extractall(folder, members)
    return folder / f"deepspeed-{version}"


def commit_all(folder):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "-A"], [*identity, "commit", "-qm", "all"]):
        subprocess.run(["git", *command], cwd=folder, check=True)
    return folder


def copy_checkout(target):
    return shutil.copytree(CHECKOUT, target, ignore=shutil.ignore_patterns(".*", "__pycache__", "tests"))


def installed_ops(package):
    record = (package / "git_version_info_installed.py").read_text()
    return {name for name, on in ast.literal_eval(re.search(r"installed_ops=(.*)", record)[1]).items() if on}
