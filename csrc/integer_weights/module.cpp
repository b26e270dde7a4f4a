// The Python module of the kernels for integer weights. It only says where they are: the decoder calls them.
#include <Python.h>

#include "../kernels/gemv/integer.h"

namespace {

PyObject* address_of_kernels(PyObject*, PyObject*)
{
    return PyLong_FromVoidPtr(const_cast<ds_rocm_compat::kernels::IntegerKernels*>(ds_rocm_compat::kernels::integer_kernels()));
}

PyMethodDef functions[] = {{"kernels", address_of_kernels, METH_NOARGS}, {}};
PyModuleDef definition = {PyModuleDef_HEAD_INIT, "integer_weights", nullptr, 0, functions};

}  // namespace

PyMODINIT_FUNC PyInit_integer_weights() { return PyModuleDef_Init(&definition); }
