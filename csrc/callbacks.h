// Callables that the interpreter runs in the program's own threads. They are C, so they add no
// frame to its stacks, tracebacks or torch.compile graphs.
#pragma once

#include <Python.h>

#include <cstdint>

namespace gilmon {

// on_collection, for gc.callbacks; ends in a null entry.
extern PyMethodDef g_gc_callbacks[];

// A new callable that calls `function` and marks the call as a span of this kind.
PyObject* timed(PyObject* function, uint32_t span_kind);

// Has the main thread call `function` between two bytecodes. False if the queue is full.
bool call_on_main_thread(PyObject* function);

// Before Python 3.12: has another thread call `function` at its next call or return. False if the
// thread is gone or another such call is pending.
bool call_on_thread(unsigned long ident, PyObject* function);

}  // namespace gilmon
