// Callables that the interpreter runs in the program's own threads. They are C, so they add no
// frame to its stacks, tracebacks or torch.compile graphs.
#pragma once

#include <Python.h>

#include <cstdint>
#include <string>

namespace gilmon {

// gilmon/_native.pyi describes them. The list ends in a null entry.
extern PyMethodDef g_callbacks[];

// In the child of a fork: what the parent's signal handler raised is for the parent alone.
void forget_interruption();

// Runs `function` on a real thread, whatever gevent has made of Python's, and returns its id.
uint32_t start_python_thread(const std::string& name, PyObject* function);

}  // namespace gilmon
