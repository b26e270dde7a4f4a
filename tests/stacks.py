"""Runs commands on the rig's stacks."""

import contextlib
import functools
import json
import os
import subprocess
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import pytest
from rig.rocm_torch import site_packages

from ds_rocm_compat.ops import FUSED as FUSED
from ds_rocm_compat.ops import INTEGERS as INTEGERS
from ds_rocm_compat.ops import MAIN_OPS as MAIN_OPS
from ds_rocm_compat.ops import OPS
from ds_rocm_compat.system.stack import TESTED

UNSUPPORTED = {name: facts.unsupported for name, facts in OPS.items() if facts.unsupported}
TESTS = Path(__file__).parent
CHECKOUT = TESTS.parent
SCRIPTS = TESTS / "scripts"
NEWEST_DEEPSPEED = TESTED["DeepSpeed"][1]
subtests = None  # of the running test; conftest.py sets it
_CACHE_HOME = tempfile.TemporaryDirectory()
# A prefix for commands that must obey file permissions, also when the tests run as root.
UNPRIVILEGED = ("setpriv", "--bounding-set=-dac_override,-dac_read_search") if os.geteuid() == 0 else ()


@dataclass(frozen=True)
class Stack:
    deepspeed: str
    torch: str
    rocm: str
    gpu: str
    stock: bool = False
    transformers: str = ""
    venv: str = ""
    python_version: str = ""

    def __str__(self):
        return f"ds{self.deepspeed}-torch{self.torch}-rocm{self.rocm}-{self.gpu}-{self.transformers}".rstrip("-")

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def variables(self):
        return _variables(self)

    @property
    def rocm_root(self):
        return Path(self.variables["ROCM_PATH"])

    @property
    def site_packages(self):
        return site_packages(Path(self.variables["VIRTUAL_ENV"]))

    def environment(self, changes):
        """A change of None unsets the variable."""
        return {name: str(value) for name, value in {**self.variables, **changes}.items() if value is not None}

    def start(self, *command, cwd=None, prefix=(), **env):
        return subprocess.Popen(
            list(map(str, (*prefix, *command))),
            env=self.environment(env),
            cwd=cwd or TESTS,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def run(self, *command, status=0, **settings):
        return finish(self.start(*command, **settings), status)

    def python(self, code, *arguments, **settings):
        return self.run("python", "-c", textwrap.dedent(code), *arguments, **settings)

    def script(self, name, *arguments, **settings):
        """What a script in scripts/ printed last, as JSON."""
        return last_json(self.run("python", SCRIPTS / f"{name}.py", *arguments, **settings))

    def check(self, name, *arguments, **env):
        """Runs a file of models/check_*.py with this stack's own pytest. Each check becomes a subtest."""
        options = "--noconftest -p in_stack -p no:cacheprovider -p no:logging -q --tb=short --disable-warnings".split()
        with tempfile.NamedTemporaryFile() as report:
            command = ("pytest", *options, f"--junitxml={report.name}", f"check_{name}.py", *arguments)
            result = self.run(*command, cwd=TESTS / "models", status=None, **{"TORCHDYNAMO_DISABLE": 0, **env})
            for case in ElementTree.parse(report.name).iter("testcase") if os.path.getsize(report.name) else ():
                with subtests.test(f"{case.get('classname')}::{case.get('name')}"):
                    if faults := [item.text for item in case if item.tag in ("failure", "error", "skipped")]:
                        pytest.fail(faults[0], pytrace=False)
        assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]

    def ranks(self, count, script, folder, *arguments):
        """What each rank of a script in models/ printed last, as JSON."""
        settings = {"DS_ROCM_RIG_GPUS": ",".join([self.gpu] * count), "cwd": TESTS / "models"}
        started = [self.start("python", script, folder, rank, *arguments, **settings) for rank in range(count)]
        with ThreadPoolExecutor(count) as pool:
            return [last_json(result) for result in pool.map(finish, started)]

    def build_without(self, fix, op, cache):
        self.run("python", SCRIPTS / "without_fix.py", fix, "build", op, DS_ROCM_COMPAT_CACHE=cache)

    def cli_json(self, *arguments, **settings):
        return json.loads(self.run("python", "-m", "ds_rocm_compat", *arguments, "--json", **settings).stdout)


@functools.cache
def _variables(stack):
    options = [
        f"--{name.replace('_', '-')}={value}" for name, value in vars(stack).items() if value and name != "stock"
    ]
    command = [TESTS / "rig/run", *options, *["--stock"] * stack.stock, "--", "env", "-0"]
    listing = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    variables = dict(item.split("=", 1) for item in os.fsdecode(listing).split("\0") if item)
    # Keeps the user's own op cache out of the tests, but not their models.
    return {
        "HF_HOME": str(Path.home() / ".cache/huggingface"),
        **variables,
        "XDG_CACHE_HOME": _CACHE_HOME.name,
        "TMPDIR": _CACHE_HOME.name,
    }


def finish(process, status=0):
    """`status` None accepts any."""
    stdout, stderr = process.communicate(timeout=3000)
    assert status in (None, process.returncode), f"exit status {process.returncode}\n{stdout[-3000:]}\n{stderr[-4000:]}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def last_json(result):
    """DeepSpeed logs to the same stream, also in lines that start with a bracket."""
    for line in reversed(result.stdout.splitlines()):
        with contextlib.suppress(json.JSONDecodeError):
            if isinstance(value := json.loads(line), (dict, list)):
                return value
    raise AssertionError(f"no JSON in: {result.stdout}")


def linked_copy(source, target, *without):
    """A folder of links to the items of `source`, less the relative paths `without`."""
    target.mkdir()
    for item in source.iterdir():
        inner = [path.split("/", 1)[1] for path in without if path.startswith(f"{item.name}/")]
        if inner:
            linked_copy(item, target / item.name, *inner)
        elif item.name not in without:
            (target / item.name).symlink_to(item)
    return target


def without_rocm(stack, folder):
    """Settings for a machine that has this Python and the basic tools, but no ROCm and no compiler."""
    folder.mkdir(exist_ok=True)
    for name in ("sh", "bash", "uname"):
        (folder / name).symlink_to(f"/bin/{name}")
    return {"ROCM_PATH": None, "PATH": f"{stack.variables['VIRTUAL_ENV']}/bin:{folder}"}


OLDEST = Stack("0.14.2", "2.3.0", "6.0", "gfx1100")
NEWEST = Stack(NEWEST_DEEPSPEED, "2.6", "6.3", "gfx942")
TODAY = NEWEST.but(transformers="5.27.1")
CLUSTER = Stack("0.18.6", "2.6", "6.3", "gfx942")
LATEST = Stack(NEWEST_DEEPSPEED, "2.13", "7.2", "gfx1201", transformers="5.27.1")  # with the real hipcc
FROM_PIP = Stack(NEWEST_DEEPSPEED, "2.16", "10.1", "gfx1150", transformers="5.27.1")  # HIP's headers alone
APPS_PINS = [OLDEST.but(deepspeed=release) for release in ("0.10.3", "0.8.3")]  # Coqui's and Tortoise's
OLD_ABI = OLDEST.but(torch="old-abi", gpu="none", transformers="none")
CORNERS = (OLDEST, NEWEST)
# Every ROCm with both archs, and every minor version of DeepSpeed and of torch.
MATRIX = (
    OLDEST,
    Stack("0.15.4", "2.4", "6.0", "gfx942"),
    Stack(NEWEST_DEEPSPEED, "2.3.0", "6.0", "gfx1100"),
    Stack("0.16.9", "2.5", "6.1", "gfx1100"),
    Stack("0.14.0", "2.4", "6.1", "gfx942"),
    Stack("0.17.1", "2.7", "6.2", "gfx1100"),
    Stack("0.19.9", "2.7", "6.2", "gfx942"),
    Stack("0.19.0", "2.8", "6.3", "gfx1100"),
    Stack(NEWEST_DEEPSPEED, "2.9", "6.3", "gfx1100"),
    CLUSTER,
    NEWEST,
    Stack("0.18.6", "2.10", "6.4", "gfx90a"),
    Stack("0.16.9", "2.12", "7.2", "gfx950"),
    Stack(NEWEST_DEEPSPEED, "2.14", "7.2", "gfx1151", transformers="5.27.1"),
    LATEST,
    FROM_PIP,
)
