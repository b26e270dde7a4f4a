// The little that we need of Python's C API. pybind11 would take longer to compile than all the kernels.
#pragma once

#include <Python.h>
#include <c10/util/Exception.h>

#include <cstring>
#include <memory>
#include <stdexcept>

namespace ds_rocm_compat::decoder {

struct PythonError {};  // which Python has recorded already

using Owned = std::unique_ptr<PyObject, void (*)(PyObject*)>;

inline Owned owned(PyObject* object)
{
    if (!object) throw PythonError();
    return {object, Py_DecRef};
}

inline PyObject* argument(PyObject* arguments, int index)
{
    PyObject* item = PyTuple_GetItem(arguments, index);
    if (!item) throw PythonError();
    return item;
}

// The memory of a ctypes object or a bytearray, for as long as that lives.
inline Py_buffer memory_of(PyObject* object)
{
    Py_buffer view;
    if (PyObject_GetBuffer(object, &view, PyBUF_SIMPLE)) throw PythonError();
    const Py_buffer copy = view;
    PyBuffer_Release(&view);
    return copy;
}

template <typename Struct> Struct struct_in(PyObject* object)
{
    const Py_buffer memory = memory_of(object);
    if (memory.len != sizeof(Struct)) throw std::invalid_argument("This is not the struct that the function takes.");
    Struct value;
    std::memcpy(&value, memory.buf, sizeof value);
    return value;
}

template <PyObject* (*function)(PyObject*)> PyObject* exported(PyObject*, PyObject* arguments)
{
    try {
        return function(arguments);
    } catch (const PythonError&) {
        return nullptr;
    } catch (const c10::OutOfMemoryError& error) {  // apps catch it by its class, and try a smaller batch
        const Owned cuda(PyImport_ImportModule("torch.cuda"), Py_DecRef);
        const Owned kind(cuda ? PyObject_GetAttrString(cuda.get(), "OutOfMemoryError") : nullptr, Py_DecRef);
        return kind ? PyErr_Format(kind.get(), "%s", error.what_without_backtrace()) : nullptr;
    } catch (const std::exception& error) {
        return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
    }
}

}  // namespace ds_rocm_compat::decoder
