// Marks the ends of steps. A step's work leaves the caches cold, and the same few lines then take
// 8 µs in Python, and microseconds more through pybind11's dispatch.
#pragma once

#include <Python.h>

namespace gilmon {

// gilmon/_native.pyi describes it.
PyObject* mark_step(PyObject* module, PyObject* const* arguments, Py_ssize_t count);

}  // namespace gilmon
