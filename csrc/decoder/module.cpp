// The op's Python module. It takes bare addresses: models/fused/ checks the tensors, and fills in the structs.
#include "abi.h"
#include "decoder.h"
#include "fingerprint.h"
#include "matmul.h"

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

// Takes a Call; for a prefill, a function from a layer's index to the tensor that its attention gives; and with an exchange,
// a function that sums it over the ranks.
PyObject* step(PyObject* arguments)
{
    const Call call = struct_in<Call>(argument(arguments, 0));
    Matmuls matmuls(call);
    if (!call.is_prefill && !call.exchange.data) {
        const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> other_threads_run(PyEval_SaveThread(), PyEval_RestoreThread);
        Run(call, std::ref(matmuls), nullptr, nullptr).launch_all();
        Py_RETURN_NONE;
    }
    // Each of the two holds a large tensor only until the other has made its own.
    Owned attended(nullptr, Py_DecRef);
    const auto multiply = [&](const Linear& linear, const void* operand) {
        const Sums sums = matmuls(linear, operand);
        attended.reset();
        return sums;
    };
    const auto attend = [&](int layer) {
        matmuls.release();
        attended = owned(PyObject_CallFunction(argument(arguments, 1), "i", layer));
        return PyLong_AsVoidPtr(owned(PyObject_CallMethod(attended.get(), "data_ptr", nullptr)).get());
    };
    const auto all_reduce = [&] { owned(PyObject_CallNoArgs(argument(arguments, 2))); };
    Run(call, multiply, attend, all_reduce).launch_all();
    Py_RETURN_NONE;
}

PyObject* choice_floats(PyObject* arguments) { return PyLong_FromLongLong(workspace_floats(struct_in<NextToken>(argument(arguments, 0)))); }

PyObject* choose(PyObject* arguments)
{
    kernels::choose(struct_in<NextToken>(argument(arguments, 0)));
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
    {"choice_floats", exported<choice_floats>, METH_VARARGS},
    {"choose", exported<choose>, METH_VARARGS},
    {"penalise", exported<penalise>, METH_VARARGS},
    {"keep_top", exported<keep_top>, METH_VARARGS},
    {},
};

PyModuleDef definition = {PyModuleDef_HEAD_INIT, "fused_decoder", nullptr, 0, functions};

}  // namespace
}  // namespace ds_rocm_compat::decoder

PyMODINIT_FUNC PyInit_fused_decoder() { return PyModuleDef_Init(&ds_rocm_compat::decoder::definition); }
