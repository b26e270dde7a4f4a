// The op's Python module. It takes bare addresses: models/fused/ checks the tensors, and fills in the structs.
#include "abi.h"
#include "decoder.h"
#include "fingerprint.h"

namespace ds_rocm_compat::decoder {
namespace {

PyObject* number_of(const Fingerprint& fingerprint)
{
    return PyErr_Occurred() ? nullptr : PyLong_FromUnsignedLongLong(fingerprint.value());
}

// Takes a list of modules, and a bytearray for the trail.
PyObject* fingerprint_modules(PyObject* arguments)
{
    const Py_buffer trail = memory_of(argument(arguments, 1));
    Fingerprint fingerprint(static_cast<const void**>(trail.buf), trail.len / sizeof(void*));
    fingerprint.add_modules(argument(arguments, 0));
    return number_of(fingerprint);
}

// Takes a list of tensors, and whether their holders count.
PyObject* fingerprint_tensors(PyObject* arguments)
{
    Fingerprint fingerprint;
    fingerprint.add_tensors(argument(arguments, 0), argument(arguments, 1) == Py_True);
    return number_of(fingerprint);
}

PyObject* variants(PyObject* arguments) { return PyLong_FromLong(variants_of(struct_in<Call>(argument(arguments, 0)))); }

PyObject* scratch_floats(PyObject* arguments) { return PyLong_FromLongLong(Scratch(struct_in<Call>(argument(arguments, 0))).end); }

// Takes a Call, and with `uses_blas` a function from a step's index to its Sums.
PyObject* step(PyObject* arguments)
{
    const Call call = struct_in<Call>(argument(arguments, 0));
    if (call.uses_blas) {
        PyObject* blas = argument(arguments, 1);
        Run(call, [&](int index) { return struct_in<Sums>(owned(PyObject_CallFunction(blas, "i", index)).get()); }).launch_all();
    } else {
        const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> other_threads_run(PyEval_SaveThread(), PyEval_RestoreThread);
        Run(call, nullptr).launch_all();
    }
    Py_RETURN_NONE;
}

PyObject* penalise(PyObject* arguments)
{
    kernels::penalise(struct_in<Scores>(argument(arguments, 0)), struct_in<Penalty>(argument(arguments, 1)));
    Py_RETURN_NONE;
}

PyObject* keep_top(PyObject* arguments)
{
    kernels::keep_top(struct_in<Scores>(argument(arguments, 0)), struct_in<Cut>(argument(arguments, 1)));
    Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"describe_abi", exported<describe_abi>, METH_VARARGS},
    {"fingerprint_modules", exported<fingerprint_modules>, METH_VARARGS},
    {"fingerprint_tensors", exported<fingerprint_tensors>, METH_VARARGS},
    {"variants", exported<variants>, METH_VARARGS},
    {"scratch_floats", exported<scratch_floats>, METH_VARARGS},
    {"step", exported<step>, METH_VARARGS},
    {"penalise", exported<penalise>, METH_VARARGS},
    {"keep_top", exported<keep_top>, METH_VARARGS},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fused_decoder", nullptr, 0, functions};

}  // namespace
}  // namespace ds_rocm_compat::decoder

PyMODINIT_FUNC PyInit_fused_decoder() { return PyModuleDef_Init(&ds_rocm_compat::decoder::definition); }
