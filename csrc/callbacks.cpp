#include "callbacks.h"

#include <frameobject.h>

#include <utility>

#include "marks.h"
#include "python_frames.h"

namespace gilmon {
namespace {

PyObject* on_collection(PyObject*, PyObject* arguments) {
  PyObject* phase = nullptr;
  PyObject* info = nullptr;
  if (PyArg_ParseTuple(arguments, "UO!", &phase, &PyDict_Type, &info) == 0) return nullptr;
  PyObject* generation = PyDict_GetItemString(info, "generation");
  if (generation != nullptr && PyLong_Check(generation)) {
    const bool begins = PyUnicode_CompareWithASCIIString(phase, "start") == 0;
    const auto value = static_cast<uint32_t>(PyLong_AsUnsignedLongMask(generation));
    g_marks.record(begins ? kSpanBegin : kSpanEnd, std::min(value, kGenerations - 1));
  }
  Py_RETURN_NONE;
}

PyObject* call_timed(PyObject* self, PyObject* arguments, PyObject* keywords) {
  const auto kind = static_cast<uint32_t>(PyLong_AsUnsignedLong(PyTuple_GET_ITEM(self, 1)));
  g_marks.record(kSpanBegin, kind);
  PyObject* result = PyObject_Call(PyTuple_GET_ITEM(self, 0), arguments, keywords);
  g_marks.record(kSpanEnd, kind);
  return result;
}

PyMethodDef g_timed_method{"timed",
                           reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_timed)),
                           METH_VARARGS | METH_KEYWORDS, nullptr};

int call_and_release(void* function) {
  PyObject* result = PyObject_CallNoArgs(static_cast<PyObject*>(function));
  Py_DECREF(static_cast<PyObject*>(function));
  Py_XDECREF(result);
  return result != nullptr ? 0 : -1;
}

PyObject* g_pending_function = nullptr;
void* g_displaced_profile_function = nullptr;

int run_pending(PyObject* argument, PyFrameObject* frame, int what, PyObject* detail) {
  const auto displaced = reinterpret_cast<Py_tracefunc>(g_displaced_profile_function);
  swap_profile_function(PyThreadState_Get(), g_displaced_profile_function);
  if (displaced != nullptr && displaced(argument, frame, what, detail) != 0) return -1;
  PyObject* function = std::exchange(g_pending_function, nullptr);
  return function != nullptr ? call_and_release(function) : 0;
}

}  // namespace

PyMethodDef g_gc_callbacks[] = {{"on_collection", on_collection, METH_VARARGS, nullptr}, {}};

PyObject* timed(PyObject* function, uint32_t span_kind) {
  PyObject* state = Py_BuildValue("(OI)", function, span_kind);
  PyObject* callable = state != nullptr ? PyCFunction_New(&g_timed_method, state) : nullptr;
  Py_XDECREF(state);
  return callable;
}

bool call_on_main_thread(PyObject* function) {
  if (Py_AddPendingCall(call_and_release, function) != 0) return false;
  Py_INCREF(function);
  return true;
}

bool call_on_thread(unsigned long ident, PyObject* function) {
  void* const ours = reinterpret_cast<void*>(&run_pending);
  PyThreadState* target = nullptr;
  for (PyThreadState* state = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
       state != nullptr; state = PyThreadState_Next(state)) {
    if (profile_function(state) == ours) return false;
    if (state->thread_id == ident) target = state;
  }
  if (target == nullptr) return false;
  Py_XSETREF(g_pending_function, Py_NewRef(function));
  g_displaced_profile_function = swap_profile_function(target, ours);
  return true;
}

}  // namespace gilmon
