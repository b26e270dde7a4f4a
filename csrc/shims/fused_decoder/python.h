// The little that we need of Python's C API. pybind11 would take longer to compile than all the kernels.
#pragma once

#include <Python.h>

#include <exception>
#include <memory>
#include <vector>

namespace ds_rocm_compat::decoder {

struct PythonError {};  // which Python has recorded already

using Owned = std::unique_ptr<PyObject, void (*)(PyObject*)>;

inline Owned owned(PyObject* object)
{
    if (!object) throw PythonError();
    return {object, Py_DecRef};
}

// As PyArg_ParseTuple, whose `K` also fills a pointer, and whose `i` an enum.
template <typename... Targets> void unpack(PyObject* tuple, const char* format, Targets&... targets)
{
    if (!PyArg_ParseTuple(tuple, format, &targets...)) throw PythonError();
}

template <typename Item> std::vector<Item> unpack_list(PyObject* list, Item (*unpack_item)(PyObject*))
{
    const Owned tuple = owned(PySequence_Tuple(list));
    std::vector<Item> items;
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(tuple.get()); i++) items.push_back(unpack_item(PyTuple_GET_ITEM(tuple.get(), i)));
    return items;
}

template <PyObject* (*function)(PyObject*)> PyObject* exported(PyObject*, PyObject* arguments)
{
    try {
        return function(arguments);
    } catch (const PythonError&) {
        return nullptr;
    } catch (const std::exception& error) {
        return PyErr_Format(PyExc_RuntimeError, "%s", error.what());
    }
}

}  // namespace ds_rocm_compat::decoder
