/* The floor for a Python tracer: the same hook, a clock read and a store for each event, and nothing kept. */
#include <Python.h>
#include <x86intrin.h>

static uint64_t ring[4096], events;

#if PY_MINOR_VERSION >= 12
static PyObject *on_event(PyObject *self, PyObject *const *arguments, size_t count, PyObject *names) {
    ring[events++ % 4096] = __rdtsc();
    return Py_None;
}

static PyMethodDef definition = {"on_event", (PyCFunction)on_event, METH_FASTCALL, NULL};

static void install(void) {
    PyObject *monitoring = PySys_GetObject("monitoring"), *callback = PyCFunction_New(&definition, NULL);
    ((PyCFunctionObject *)callback)->vectorcall = on_event;
    const int tool = 4, py_start = 1, py_return = 4;
    PyObject_CallMethod(monitoring, "use_tool_id", "is", tool, "floor");
    PyObject_CallMethod(monitoring, "register_callback", "iiO", tool, py_start, callback);
    PyObject_CallMethod(monitoring, "register_callback", "iiO", tool, py_return, callback);
    PyObject_CallMethod(monitoring, "set_events", "ii", tool, py_start | py_return);
}
#else
static int on_event(PyObject *self, PyFrameObject *frame, int event, PyObject *argument) {
    if (event == PyTrace_CALL || event == PyTrace_RETURN) ring[events++ % 4096] = __rdtsc();
    return 0;
}

static void install(void) { PyEval_SetProfile(on_event, NULL); }
#endif

__attribute__((destructor)) static void report(void) {
    printf("{\"events\": %lu, \"last\": %lu}\n", events, ring[(events - 1) % 4096]);
}

PyMODINIT_FUNC PyInit_floor(void) {
    static PyModuleDef module = {PyModuleDef_HEAD_INIT, "floor", NULL, -1};
    install();
    return PyModule_Create(&module);
}
