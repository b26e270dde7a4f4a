// A number that changes when some torch modules or tensors do. It is taken for each token, and Python would
// spend as long on it as the GPU does on the token. It keeps nothing alive, and does not read the tensors' values.
#pragma once

#include <c10/core/TensorImpl.h>

#include "python.h"

namespace ds_rocm_compat::decoder {

class Fingerprint {
public:
    // `trail` is the caller's room for the addresses that the walk visits. Between two tokens they leave the CPU's
    // caches, and the last walk's let this one fetch them ahead. A stale one does no harm.
    explicit Fingerprint(const void** trail = nullptr, size_t length = 0) : trail_(trail), trail_end_(trail + length) {}

    // With all the modules below them.
    void add_modules(PyObject* list)
    {
        for (Py_ssize_t i = 0; i < PyList_Size(list); i++) add_module(PyList_GET_ITEM(list, i), 0);
    }

    // The first is a tensor. `with_holders` also counts all who hold one of them, or another view of its memory.
    void add_tensors(PyObject* list, bool with_holders)
    {
        for (Py_ssize_t i = 0; i < PyList_Size(list); i++) {
            PyObject* item = PyList_GET_ITEM(list, i);
            const c10::TensorImpl* tensor = Py_TYPE(item) == Py_TYPE(PyList_GET_ITEM(list, 0)) ? add_tensor(item) : nullptr;
            add(tensor);
            if (!tensor || !with_holders) continue;
            add(Py_REFCNT(item));
            add(c10::raw::intrusive_ptr::use_count(const_cast<c10::TensorImpl*>(tensor)));
            add(tensor->unsafe_storage().use_count());
        }
    }

    uint64_t value() const { return value_; }

private:
    static constexpr int kDeepest = 32;  // a module may hold itself
    static constexpr int kAhead = 24, kLine = 64;

    void visit(const void* address, int lines = 1)
    {
        for (int i = 0; i < lines && trail_end_ - trail_ > kAhead; i++) {
            __builtin_prefetch(trail_[kAhead]);
            *trail_++ = static_cast<const char*>(address) + i * kLine;
        }
    }

    void add(uint64_t number)
    {
        value_ = (value_ ^ number) * 0x9e3779b97f4a7c15;
        value_ ^= value_ >> 32;
    }

    void add(const void* address) { add(reinterpret_cast<uint64_t>(address)); }

    // False unless it is a dict with items.
    bool visit_table(PyObject* dict)
    {
        visit(dict);
        if (!dict || !PyDict_Check(dict) || !PyDict_GET_SIZE(dict)) return false;
        const auto& parts = *reinterpret_cast<PyDictObject*>(dict);
        visit(parts.ma_values ? static_cast<const void*>(parts.ma_values) : parts.ma_keys, 2 + PyDict_GET_SIZE(dict) / 4);
        return true;
    }

    template <typename Body> void each(PyObject* dict, Body body)
    {
        PyObject *key, *item;
        if (!visit_table(dict)) return;
        for (Py_ssize_t position = 0; PyDict_Next(dict, &position, &key, &item);) body(key, item);
    }

    // Attributes count by their addresses, so the caller keeps the old values from being freed.
    void add_module(PyObject* module, int depth)
    {
        static PyObject *const children = name("_modules"), *const parameters = name("_parameters"), *const buffers = name("_buffers");
        static PyObject* const hooks[] = {name("_forward_hooks"), name("_forward_pre_hooks")};
        visit(module);
        add(Py_TYPE(module));
        if (module == Py_None || depth > kDeepest) return;
        const Owned attributes = owned(PyObject_GenericGetDict(module, nullptr));
        const auto table = [&](PyObject* key) { return PyDict_GetItemWithError(attributes.get(), key); };
        add_attributes(attributes.get());
        for (PyObject* kind : hooks) each(table(kind), [&](PyObject* handle, PyObject*) { add(PyObject_Hash(handle)); });
        each(table(parameters), [&](PyObject*, PyObject* item) { add_tensor(item); });
        each(table(buffers), [&](PyObject*, PyObject* item) {
            const c10::TensorImpl* tensor = add_tensor(item);
            if (tensor && tensor->version_counter().enabled()) add(tensor->version_counter().current_version());
        });
        each(table(children), [&](PyObject*, PyObject* item) { add_module(item, depth + 1); });
    }

    void add_attributes(PyObject* dict)
    {
#if PY_VERSION_HEX < 0x030d0000  // up to here a dict counts its own changes, and reading it would take most of our time
        visit_table(dict);
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
        add(reinterpret_cast<PyDictObject*>(dict)->ma_version_tag);
#pragma GCC diagnostic pop
#else
        each(dict, [&](PyObject*, PyObject* item) { add(item); });
#endif
    }

    // Null unless it has plain memory.
    const c10::TensorImpl* add_tensor(PyObject* object)
    {
        static PyObject* const implementation = name("_cdata");
        visit(object);
        add(Py_TYPE(object));
        if (object == Py_None) return nullptr;
        const auto& tensor = *static_cast<const c10::TensorImpl*>(PyLong_AsVoidPtr(owned(PyObject_GetAttr(object, implementation)).get()));
        visit(&tensor, 4);
        add(tensor.key_set().raw_repr());
        if (!tensor.has_storage() || tensor.is_python_dispatch()) return nullptr;
        visit(tensor.unsafe_storage().unsafeGetStorageImpl(), 2);
        add(tensor.unsafe_storage().data());
        add(tensor.storage_offset());
        add(uint64_t(c10::typeMetaToScalarType(tensor.dtype())) << 8 | uint8_t(tensor.device().index()));
        for (const int64_t size : tensor.sizes()) add(size);
        for (const int64_t stride : tensor.strides()) add(stride);
        return &tensor;
    }

    static PyObject* name(const char* text) { return PyUnicode_InternFromString(text); }

    const void **trail_, **trail_end_;
    uint64_t value_ = 1;
};

}  // namespace ds_rocm_compat::decoder
