"""Many processes, and builds that are cut short."""

import os
import signal
import time
from pathlib import Path

import pytest
from stacks import NEWEST, SCRIPTS, finish, last_json
from tiny_op import outcome


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def processes_in(folder):
    def works_there(process):
        try:
            return os.readlink(process / "cwd").startswith(str(folder))
        except OSError:
            return False

    return [int(process.name) for process in Path("/proc").glob("[0-9]*") if works_there(process)]


def meeting(folder, count):
    """Code that makes `count` processes go on together."""
    folder.mkdir()
    return f"""import time
open(f'{folder}/{{os.getpid()}}', 'w').close()
while len(os.listdir('{folder}')) < {count}: time.sleep(0.1)
"""


def test_32_processes_share_one_compile(tmp_path):
    code = f"import os, runpy, deepspeed\n{meeting(tmp_path / 'ready', 32)}runpy.run_path('{SCRIPTS}/load.py')"
    started = [
        NEWEST.start("python", "-c", code, "spatial_inference", DS_ROCM_COMPAT_CACHE=tmp_path / "cache")
        for _ in range(32)
    ]
    results = [finish(process) for process in started]
    assert sum("ds-rocm-compat: building" in result.stderr for result in results) == 1
    assert sum("which is building spatial_inference" in result.stderr for result in results) == 31
    assert all("nhwc_bias_add" in last_json(result)["spatial_inference"]["exports"] for result in results)


def test_waiters_get_the_builders_error_and_a_later_load_tries_again(tiny, tmp_path):
    tiny.set_answer("no_such_name")
    together = meeting(tmp_path / "ready", 3)
    results = [outcome(process) for process in [tiny.start(TINY_BEFORE=together) for _ in range(3)]]
    assert sum(result["built"] for result in results) == 1
    assert len({result["error"] for result in results}) == 1
    assert tiny.load()["built"]


def test_results_are_right_where_there_are_no_locks(tiny, tmp_path):
    no_locks = (
        "import errno, fcntl\ndef flock(*_): raise OSError(errno.ENOLCK, 'No locks available')\nfcntl.flock = flock\n"
    )
    together = no_locks + meeting(tmp_path / "ready", 3)
    results = [outcome(process) for process in [tiny.start(TINY_BEFORE=together) for _ in range(3)]]
    assert [(result["built"], result["answer"]) for result in results] == [(True, 42)] * 3
    assert not tiny.stages()


def pausing_at(test, marker):
    """Code that stops the process at the first audit event that passes `test`, until `marker` is removed."""
    return f"""
import time
def pause(event, details, first=[True]):
    if first and {test}:
        first.clear()
        open('{marker}', 'w').close()
        while os.path.exists('{marker}'): time.sleep(0.02)
sys.addaudithook(pause)
"""


STAGING = "event == 'open' and 'stage-' in str(details[0]) and str(details[0]).endswith('.cu')"
PUBLISHING = "event == 'os.rename' and str(details[1]).endswith('.so')"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM, signal.SIGINT], ids=["kill-9", "kill", "ctrl-c"])
@pytest.mark.parametrize("stage", ["staging", "compiling", "publishing"])
def test_the_next_load_succeeds_after_a_build_is_cut_short(tiny, tmp_path, stage, how):
    marker, gate = tmp_path / "paused", tiny.sources / "gate"
    # A compiler that includes a FIFO waits until it is ended.
    os.mkfifo(gate)
    settings = {"TINY_FLAGS": f"-include {gate}"}
    if stage != "compiling":
        gate.unlink()
        gate.touch()
    pause = {"staging": STAGING, "compiling": "False", "publishing": PUBLISHING}[stage]
    process = tiny.start(
        TINY_BEFORE="import signal; signal.signal(2, signal.default_int_handler)" + pausing_at(pause, marker),
        **settings,
    )
    wait_for(lambda: marker.exists() or len(processes_in(tiny.cache)) >= 3)
    if stage == "publishing":
        wait_for(marker.exists)
    os.killpg(process.pid, how)
    assert finish(process, None).returncode == -how
    wait_for(lambda: not processes_in(tiny.cache))
    assert how != signal.SIGINT or not tiny.stages()
    gate.unlink()
    gate.touch()
    result = tiny.load(**settings)
    assert (result["built"], result["answer"]) == (True, 42)
    assert not tiny.stages()


def test_clear_breaks_neither_a_running_build_nor_a_loaded_op(tiny, tmp_path):
    for number, moment in enumerate((PUBLISHING, "event == 'import' and details[0] == 'tiny' and details[1]")):
        marker = tmp_path / f"paused-{number}"
        process = tiny.start(TINY_BEFORE=pausing_at(moment, marker))
        wait_for(marker.exists)
        NEWEST.run("ds-rocm-compat", "cache", "clear", DS_ROCM_COMPAT_CACHE=tiny.cache)
        marker.unlink()
        assert outcome(process)["answer"] == 42
    clear_first = "TinyBuilder('tiny').load(); assert not os.system('ds-rocm-compat cache clear')"
    result = tiny.load(TINY_BEFORE=clear_first)
    assert result["answer"] == 42 and not os.path.exists(result["file"])


def test_a_job_does_not_depend_on_the_entry_that_it_loaded(tiny):
    """Cutting the file short does to a job what removing it on another machine does on NFS."""
    cut_short = """
entry = TinyBuilder('tiny').load().__file__
assert entry not in open('/proc/self/maps').read()
os.truncate(entry, 0)
"""
    assert tiny.load(TINY_BEFORE=cut_short)["answer"] == 42
