"""What the cache serves, and what it refuses."""

import os
import pwd
import shutil
import stat
import tempfile
from pathlib import Path

import pytest
from sources import copy_checkout
from stacks import NEWEST, OLDEST, UNPRIVILEGED, last_json, linked_copy, without_rocm


def assert_built(result, answer=42):
    assert (result["built"], result.get("answer")) == (True, answer), result


def assert_reused(result):
    assert (result["built"], result.get("answer")) == (False, 42), result


def test_a_warm_load_starts_no_process_takes_no_lock_and_imports_no_hipify(tiny):
    assert_built(tiny.load())
    watch = """
def refuse(event, details):
    if event in ("subprocess.Popen", "os.posix_spawn", "os.system", "os.fork", "fcntl.flock"):
        raise RuntimeError(event)
    if event == "import" and "hipify" in details[0]:
        raise RuntimeError(event)
sys.addaudithook(refuse)
"""
    assert_reused(tiny.load(TINY_BEFORE=watch))


def test_a_load_works_out_its_key_and_its_toolchain_once(tiny):
    count = """
import atexit, collections, ds_rocm_compat.build.pipeline as pipeline, ds_rocm_compat.system.toolchain as toolchain
calls = collections.Counter()
for owner, name in ((pipeline, "key_of"), (toolchain, "find_cxx"), (toolchain, "fingerprint")):
    setattr(owner, name, lambda *given, f=getattr(owner, name): (calls.update([f.__name__]), f(*given))[1])
atexit.register(lambda: print("calls", sorted(calls.values()), file=sys.stderr))
"""
    result = tiny.load(TINY_BEFORE=count)
    assert result["built"] and "calls [1, 1, 1]" in result["stderr"]


def wrapper(path, program):
    path.unlink(missing_ok=True)
    path.write_text(f'#!/bin/sh\nexec {program} "$@"\n')
    path.chmod(0o755)
    return path


def test_changing_any_input_rebuilds(tiny, tmp_path):
    assert_built(tiny.load())
    other_hipcc = linked_copy(NEWEST.rocm_root, tmp_path / "hipcc", "bin/hipcc")
    wrapper(other_hipcc / "bin/hipcc", NEWEST.rocm_root / "bin/hipcc")
    header = "include/hip/hip_fp16.h"
    other_hip = linked_copy(NEWEST.rocm_root, tmp_path / "hip", header)
    (other_hip / header).write_text((NEWEST.rocm_root / header).read_text() + "\n")
    for change in (
        {"TINY_FLAGS": "-DMORE"},
        {"DS_ROCM_RIG_GPUS": "gfx1100"},
        {"ROCM_PATH": other_hipcc},
        {"ROCM_PATH": other_hip},
        {"CXX": wrapper(tmp_path / "c++", "g++")},
        {"HIPCC_COMPILE_FLAGS_APPEND": "-DMORE"},
        {"stack": NEWEST.but(torch="2.3.0")},
        {"TINY_BEFORE": "import sysconfig; sysconfig.get_config_vars()['SOABI'] += 'd'"},
    ):
        assert_built(tiny.load(**change))
    assert_reused(tiny.load())
    tiny.set_answer(43)
    assert_built(tiny.load(), 43)


def test_an_op_is_rebuilt_for_the_files_of_ours_that_it_reaches_and_no_others(tmp_path):
    checkout = copy_checkout(tmp_path / "moved")
    (checkout / "src/ds_rocm_compat/build/more").mkdir()
    code = """
        import json, pathlib, sys
        from ds_rocm_compat.builders.describe import describe
        from ds_rocm_compat.builders.installed import builders
        from ds_rocm_compat.cache.key import key_of
        from ds_rocm_compat.system.stack import probe
        def keys():
            return {op: key_of(probe(), describe(builders()[op])) for op in sys.argv[1].split()}
        found = {"at first": keys()}
        for name in sys.argv[2:]:
            before = keys()
            with open(name, "a") as file:
                file.write("\\n")
            found[name] = [op for op, key in keys().items() if key != before[op]]
        print(json.dumps(found))
    """
    ops = ["transformer_inference", "fused_adam", "cpu_adam", "fused_decoder"]
    reaching = {
        "csrc/platform/bf16.h": ops[:2],
        "csrc/kernels/elementwise/norm.hip": ops[:1],
        "csrc/shims/transformer_inference/linear.h": ops[:1],
        "csrc/shims/spatial_inference/entry_points.h": [],
        "csrc/decoder/module.cpp": ops[3:],
        "csrc/platform/gpu.h": ops[::3],
        "patches/optimizer-lists.patch": ops[1:2],
        "patches/strided-parameters.rewrite": ops[2:3],
        "src/ds_rocm_compat/build/commands.py": ops,
        "src/ds_rocm_compat/build/more/flags.py": ops,
    }
    unmoved = last_json(NEWEST.python(code, " ".join(ops)))
    moved = last_json(NEWEST.python(code, " ".join(ops), *reaching, cwd=checkout, PYTHONPATH=checkout / "src"))
    assert moved == {**unmoved, **reaching}


def test_the_cpu_counts_only_for_march_native(tiny):
    other_cpu = "import ds_rocm_compat.cache.key as key; key.cpu_features = lambda: 'another CPU'"
    native = {"TINY_FLAGS": "-Xarch_host -march=native"}
    assert_built(tiny.load())
    assert_reused(tiny.load(TINY_BEFORE=other_cpu))
    assert_built(tiny.load(**native))
    assert_built(tiny.load(TINY_BEFORE=other_cpu, **native))


def test_odd_paths_work_and_a_moved_environment_reuses_its_build(tmp_path):
    odd = tmp_path / "a b $HOME 'q' \"d\" ü[1]"
    odd.mkdir()
    moved = shutil.copytree(NEWEST.site_packages / "deepspeed", odd / "site/deepspeed").parent
    torch = Path(NEWEST.python("import torch; print(torch.__path__[0])").stdout.strip())
    (moved / "torch").symlink_to(torch)
    settings = {"DS_ROCM_COMPAT_CACHE": odd / "cache", "TMPDIR": odd}
    elsewhere = {
        "PYTHONPATH": f"{moved}:{copy_checkout(odd / 'checkout')}/src",
        "ROCM_PATH": linked_copy(NEWEST.rocm_root, odd / "rocm"),
    }
    first = NEWEST.cli_json("build", "spatial_inference", **settings, **elsewhere)["libraries"]
    again = NEWEST.run("ds-rocm-compat", "verify", "spatial_inference", **settings)
    assert "building" not in again.stderr
    assert list((odd / "cache/v1").glob("*.so")) == [Path(first["spatial_inference"])]


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:5000] + bytes([data[5000] ^ 1]) + data[5001:]],
    ids=["truncated", "bit-flipped"],
)
def test_a_damaged_entry_is_a_miss(tiny, damage):
    entry = Path(tiny.load()["file"])
    entry.write_bytes(damage(entry.read_bytes()))
    assert_built(tiny.load())


def make_read_only(folder):
    for path in (folder, *folder.rglob("*")):
        if not path.is_symlink():
            path.chmod(stat.S_IMODE(path.stat().st_mode) & ~0o222)


def test_a_read_only_cache_from_a_login_node_serves_with_no_compiler(tiny, tmp_path):
    settings = {"DS_ROCM_RIG_GPUS": "", "DS_ROCM_COMPAT_CACHE": tmp_path / "filled"}
    NEWEST.run("ds-rocm-compat", "build", "Spatial-Inference", "--arch", "gfx942", "--arch=GFX1100", **settings)
    mounted = shutil.copytree(tmp_path / "filled", tmp_path / "mounted")
    make_read_only(mounted)
    machine = {**without_rocm(NEWEST, tmp_path / "bin"), "DS_ROCM_COMPAT_CACHE": mounted}
    for gpu in ("gfx942", "gfx1100"):
        assert NEWEST.cli_json("verify", "spatial_inference", DS_ROCM_RIG_GPUS=gpu, **machine)["failures"] == []
    assert (
        "There is no hipcc"
        in NEWEST.script("load", "spatial_inference", DS_ROCM_RIG_TORCH_HIP="6.2.0", **machine)["spatial_inference"][
            "error"
        ]
    )

    home = {"XDG_CACHE_HOME": tmp_path / "xdg", "prefix": UNPRIVILEGED}
    assert Path(tiny.load(DS_ROCM_COMPAT_CACHE=f"{mounted}: {tiny.cache}/:", **home)["file"]).is_relative_to(tiny.cache)
    assert Path(tiny.load(DS_ROCM_COMPAT_CACHE=mounted, **home)["file"]).is_relative_to(tmp_path / "xdg/ds-rocm-compat")
    assert_reused(tiny.load(DS_ROCM_COMPAT_CACHE=mounted, **home))


def test_the_default_is_private_whatever_the_umask(tiny, tmp_path):
    entry = Path(
        tiny.load(DS_ROCM_COMPAT_CACHE=None, XDG_CACHE_HOME=None, HOME=tmp_path, TINY_BEFORE="os.umask(0)")["file"]
    )
    assert entry.parent == tmp_path / ".cache/ds-rocm-compat/v1"
    assert stat.S_IMODE(entry.parent.parent.stat().st_mode) == 0o700
    assert not entry.stat().st_mode & 0o022


@pytest.mark.parametrize("loosened", ["entry", "folder", "parent"])
def test_an_entry_that_any_user_could_have_written_is_refused(tiny, tmp_path, loosened):
    cache = tmp_path / "parent/cache"
    entry = Path(tiny.load(DS_ROCM_COMPAT_CACHE=cache)["file"])
    {"entry": entry, "folder": entry.parent, "parent": cache.parent}[loosened].chmod(0o777)
    result = tiny.load(DS_ROCM_COMPAT_CACHE=cache, XDG_CACHE_HOME=tmp_path / "xdg")
    assert_built(result)
    assert "any user can write to" in result["stderr"]


@pytest.mark.parametrize("home", ["read-only", "read-only/missing"])
def test_read_only_site_packages_and_a_read_only_or_missing_home(tiny, tmp_path, home):
    site = shutil.copytree(NEWEST.site_packages / "deepspeed", tmp_path / "read-only/deepspeed").parent
    make_read_only(site)
    make_read_only(tiny.sources)
    machine = {
        "HOME": tmp_path / home,
        "XDG_CACHE_HOME": None,
        "DS_ROCM_COMPAT_CACHE": None,
        "TMPDIR": tmp_path,
        "PYTHONPATH": site,
    }
    result = tiny.load(prefix=UNPRIVILEGED, **machine)
    assert_built(result)
    assert Path(result["file"]).is_relative_to(tmp_path / f"ds-rocm-compat-{os.geteuid()}")


@pytest.mark.parametrize("size", ["16k", "48k"])
def test_a_full_disk_gives_a_clear_error(tiny, size):
    tiny.cache.mkdir()
    mount = f'mount -t tmpfs -o size={size},mode=755 none "$DS_ROCM_COMPAT_CACHE" && exec "$@"'
    result = tiny.load(prefix=("unshare", "--map-root-user", "--mount", "sh", "-c", mount, "-"))
    assert "no space left" in result["error"].lower()
    assert len(result["error"]) < 800


def test_a_failed_build_names_the_first_error_and_the_log(tiny):
    tiny.set_answer("no_such_name")
    first_line, cause, log = tiny.load(OLDEST)["error"].splitlines()
    assert first_line == "Building tiny.cu failed:"
    assert "error: use of undeclared identifier 'no_such_name'" in cause
    assert "hipcc" in Path(log.removeprefix("Full log: ")).read_text()
    assert not tiny.stages()


def test_progress_reaches_a_stream_with_no_fileno(tiny):
    captured = """
class Stream:
    def write(self, text): os.write(2, b"captured " + text.encode())
    def flush(self): pass
sys.stderr = Stream()
"""
    assert "captured ds-rocm-compat: built tiny" in tiny.load(TINY_BEFORE=captured)["stderr"]


def test_list_prune_and_clear_touch_only_our_own_files(tiny):
    fresh, stale, damaged = (Path(tiny.load(TINY_FLAGS=f"-DN={n}")["file"]) for n in range(3))
    os.utime(stale, (0, 0))
    damaged.write_bytes(b"")
    foreign = [tiny.cache / name for name in ("notes.txt", "v1/libtheirs.so", "v1/builds/their.log", "v2")]
    for path in foreign:
        path.touch()

    cache = {"DS_ROCM_COMPAT_CACHE": tiny.cache}
    assert listed("list", **cache) == {fresh, stale, damaged}
    assert listed("prune", **cache) == {stale, damaged}
    assert listed("clear", **cache) == {fresh}
    assert {path for path in tiny.cache.rglob("*") if path.is_file()} == set(foreign)


def listed(action, *arguments, **env):
    return {Path(row["path"]) for row in NEWEST.cli_json("cache", action, *arguments, **env)["entries"]}


@pytest.mark.parametrize("named", ["missing", "empty", "read-only"])
def test_upkeep_touches_only_the_folder_that_was_named(tiny, tmp_path, named):
    home = {"XDG_CACHE_HOME": tmp_path / "xdg"}
    entry = Path(tiny.load(DS_ROCM_COMPAT_CACHE=None, **home)["file"])
    (tmp_path / "empty").mkdir()
    make_read_only(shutil.copytree(entry.parents[1], tmp_path / "read-only"))
    for action in (["clear"], ["prune", "--days=0"]):
        assert listed(*action, DS_ROCM_COMPAT_CACHE=tmp_path / named, prefix=UNPRIVILEGED, **home) == set()
    assert listed("clear", DS_ROCM_COMPAT_CACHE=None, **home) == {entry}


def test_build_leaves_the_op_in_the_named_folder_or_fails(tmp_path):
    def build(folder, **settings):
        return NEWEST.cli_json(
            "build", "fused_decoder", DS_ROCM_COMPAT_CACHE=folder, XDG_CACHE_HOME=tmp_path, **settings
        )

    entry = Path(build(None)["libraries"]["fused_decoder"])
    assert Path(build(tmp_path / "shared")["libraries"]["fused_decoder"]) == tmp_path / "shared/v1" / entry.name
    assert (tmp_path / "shared/v1" / entry.name).read_bytes() == entry.read_bytes()
    (tmp_path / "read-only").mkdir(0o555)
    assert "Permission denied" in build(tmp_path / "read-only", prefix=UNPRIVILEGED, status=1)["error"]


@pytest.fixture
def scratch():
    """A sticky folder that every user can reach, as a cluster's /scratch."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chmod(folder, 0o1777)
        yield Path(folder)


def test_prune_keeps_what_others_may_use_until_it_is_named(tiny, scratch):
    cache = {"DS_ROCM_COMPAT_CACHE": scratch / "cache", "prefix": UNPRIVILEGED}
    shared, unreadable = (Path(tiny.load(TINY_FLAGS=f"-DN={n}", **cache)["file"]) for n in range(2))
    unreadable.chmod(0)
    for entry in (shared, unreadable):
        os.utime(entry, (0, 0))
    assert listed("prune", **cache) == set()
    assert "not in the cache" in NEWEST.run("ds-rocm-compat", "cache", "remove", "tiny", status=2, **cache).stderr
    assert listed("remove", shared.name, **cache) == {shared}
    assert listed("list", **cache) == {unreadable}


def test_another_users_cache_below_a_sticky_folder(tiny, scratch):
    built = Path(tiny.load()["file"]).parents[1]
    owner = pwd.getpwnam("daemon").pw_uid

    def load(name, **settings):
        # Only root can give a folder away.
        as_another = f"""
import pathlib
real = pathlib.Path.lstat
def lstat(path):
    status = real(path)
    return os.stat_result((*status[:4], {owner}, *status[5:])) if str(path) == '{scratch / name}' else status
pathlib.Path.lstat = lstat
"""
        cache = shutil.copytree(built, scratch / name / "ops", dirs_exist_ok=True)
        if os.geteuid() == 0:
            os.chown(scratch / name, owner, -1)
            as_another = ""
        result = tiny.load(DS_ROCM_COMPAT_CACHE=cache, TINY_BEFORE=as_another, XDG_CACHE_HOME=built, **settings)
        return Path(result["file"]).is_relative_to(cache), result["stderr"]

    assert load("daemon") == (True, "")
    is_used, said = load("project")
    assert not is_used and "export DS_ROCM_COMPAT_TRUST=daemon" in said and "chmod" not in said
    assert load("project", DS_ROCM_COMPAT_TRUST="alice, daemon") == (True, "")
