"""An op that takes seconds to build with the real compiler, for tests of everything around the build."""

from stacks import NEWEST, SCRIPTS, finish, last_json

SOURCE = """
#include <Python.h>
#include <cuda_runtime.h>
#include "answer.h"

__global__ void write_answer(int* out) { *out = ANSWER; }

static PyObject* answer(PyObject*, PyObject*)
{
    int *on_device, result;
    (void)cudaMalloc(&on_device, sizeof result);
    try {
        write_answer<<<1, 1>>>(on_device);
    } catch (const std::exception& error) {
        return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
    }
    (void)cudaMemcpy(&result, on_device, sizeof result, cudaMemcpyDeviceToHost);
    return PyLong_FromLong(result);
}

static PyMethodDef methods[] = {{"answer", answer, METH_NOARGS}, {}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "tiny", nullptr, -1, methods};
PyMODINIT_FUNC PyInit_tiny() { return PyModule_Create(&definition); }
"""


class Tiny:
    def __init__(self, folder):
        self.sources, self.cache = folder / "tiny", folder / "cache"
        self.sources.mkdir()
        (self.sources / "tiny.cu").write_text(SOURCE)
        self.set_answer(42)

    def set_answer(self, text):
        (self.sources / "answer.h").write_text(f"#define ANSWER {text}\n")

    def start(self, stack=NEWEST, **env):
        return stack.start(
            "python", SCRIPTS / "load_tiny.py", self.sources, **{"DS_ROCM_COMPAT_CACHE": self.cache, **env}
        )

    def load(self, *arguments, **env):
        return outcome(self.start(*arguments, **env))

    def stages(self):
        return list(self.cache.glob("v1/builds/stage-*"))


def outcome(process):
    result = finish(process)
    return {**last_json(result), "built": "ds-rocm-compat: building" in result.stderr, "stderr": result.stderr}
