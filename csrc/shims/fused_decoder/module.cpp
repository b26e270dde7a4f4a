// The op's Python module. It takes bare addresses: stack.py and scores.py in models/ check the tensors, and build these tuples.
#include "../../kernels/sampling.h"
#include "fingerprint.h"
#include "stack.h"

namespace ds_rocm_compat::decoder {
namespace {

Linear unpack_linear(PyObject* tuple)
{
    Linear l;
    Matrix &a = l.parts[0], &b = l.parts[1], &c = l.parts[2];
    unpack(tuple, "i(KKfp)((KKi)(KKi)(KKi))ipip", l.type, l.norm.gain, l.norm.shift, l.norm.epsilon, l.norm.centred, a.weight, a.bias,
           a.outputs, b.weight, b.bias, b.outputs, c.weight, c.bias, c.outputs, l.inputs, l.inputs_first, l.activation, l.gated);
    return l;
}

Layer unpack_layer(PyObject* tuple)
{
    Layer layer;
    Heads& h = layer.heads;
    Norm &q = h.query_norm, &k = h.key_norm;
    PyObject* linears[kStages];
    unpack(tuple, "(OOOO)iiifi(KKfp)(KKfp)i", linears[kQkv], linears[kProjection], linears[kUp], linears[kDown], h.queries, h.keys, h.size,
           h.scale, h.norm_type, q.gain, q.shift, q.epsilon, q.centred, k.gain, k.shift, k.epsilon, k.centred, layer.window);
    std::transform(linears, linears + kStages, layer.linears, unpack_linear);
    return layer;
}

CacheGroup unpack_group(PyObject* tuple)
{
    CacheGroup group;
    unpack(tuple, "Kiiiii", group.data, group.type, group.layers, group.capacity, group.begin, group.end);
    return group;
}

const Stack& stack_in(PyObject* capsule)
{
    const void* stack = PyCapsule_GetPointer(capsule, "stack");
    if (!stack) throw PythonError();
    return *static_cast<const Stack*>(stack);
}

PyObject* fingerprint(PyObject* arguments)
{
    PyObject *modules, *trail;
    unpack(arguments, "O!Y", PyTuple_Type, modules, trail);
    const auto addresses = reinterpret_cast<const void**>(PyByteArray_AS_STRING(trail));
    return PyLong_FromUnsignedLongLong(Fingerprint(modules, addresses, PyByteArray_GET_SIZE(trail) / sizeof(void*)).value());
}

PyObject* make_stack(PyObject* arguments)
{
    PyObject* layers;
    Norm n;
    unpack(arguments, "O(KKfp)", layers, n.gain, n.shift, n.epsilon, n.centred);
    const auto destroy = [](PyObject* capsule) { delete &stack_in(capsule); };
    return PyCapsule_New(new Stack(unpack_list(layers, unpack_layer), n), "stack", destroy);
}

PyObject* scratch_floats(PyObject* arguments)
{
    PyObject* stack;
    int batch, tokens;
    unpack(arguments, "Oii", stack, batch, tokens);
    return PyLong_FromLongLong(stack_in(stack).scratch_floats(batch, tokens));
}

PyObject* step(PyObject* arguments)
{
    PyObject *capsule, *groups, *blas;
    Step s;
    Frequencies& f = s.frequencies;
    unpack(arguments, "Oiii(Ki)(Ki)ppK(KKii)(KifKi)(KiL)OO(Ki)KK", capsule, s.batch, s.tokens, s.past_tokens, s.input.data, s.input.type,
           s.output.data, s.output.type, s.every_layer, s.normalises, s.scratch, s.rotary.cos, s.rotary.sin, s.rotary.type,
           s.rotary.batch_stride, f.frequencies.data, f.frequencies.type, f.scale, f.positions, f.position_stride, s.mask.data,
           s.mask.element_size, s.mask.batch_stride, groups, blas, s.operand.data, s.operand.type, s.queries, s.stream);
    s.cache = unpack_list(groups, unpack_group);
    const Stack& stack = stack_in(capsule);
    if (blas == Py_None) {
        const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> other_threads_run(PyEval_SaveThread(), PyEval_RestoreThread);
        stack.run(s);
    } else {
        s.blas = [&](int layer, Stage stage) {
            Sums sums{{}, s.operand.type};
            unpack(owned(PyObject_CallFunction(blas, "ii", layer, stage)).get(), "K|KK", sums.parts[0], sums.parts[1], sums.parts[2]);
            return sums;
        };
        stack.run(s);
    }
    Py_RETURN_NONE;
}

PyObject* penalise(PyObject* arguments)
{
    Scores s;
    Penalty p;
    Stream stream;
    unpack(arguments, "(KKii)(Kiff)K", s.in, s.out, s.batch, s.vocabulary, p.text, p.length, p.penalty, p.temperature, stream);
    kernels::penalise(s, p, stream);
    Py_RETURN_NONE;
}

PyObject* keep_top(PyObject* arguments)
{
    Scores s;
    Cut cut;
    Stream stream;
    unpack(arguments, "(KKii)(Kifi)K", s.in, s.out, s.batch, s.vocabulary, cut.top, cut.count, cut.share, cut.fewest, stream);
    kernels::keep_top(s, cut, stream);
    Py_RETURN_NONE;
}

PyMethodDef functions[] = {
    {"fingerprint", exported<fingerprint>, METH_VARARGS},
    {"make_stack", exported<make_stack>, METH_VARARGS},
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
