#include "cpython/callbacks.h"

#include <frameobject.h>

#include <future>
#include <memory>
#include <utility>

#include "cpython/free_threading.h"
#include "cpython/python_frames.h"
#include "cpython/steps.h"
#include "hooks/marks.h"
#include "worker.h"

namespace gilmon {
namespace {

PyObject* on_collection(PyObject*, PyObject* arguments) {
  PyObject* phase = nullptr;
  PyObject* info = nullptr;
  if (PyArg_ParseTuple(arguments, "UO!", &phase, &PyDict_Type, &info) == 0) return nullptr;
  PyObject* generation = PyDict_GetItemString(info, "generation");
  if (generation != nullptr && PyLong_Check(generation)) {
    const bool begins = PyUnicode_CompareWithASCIIString(phase, "start") == 0;
    // A free-threaded build has no generations, whatever it says: it walks the whole heap.
    const auto value = is_free_threaded_build()
                           ? kGenerations
                           : static_cast<uint32_t>(PyLong_AsUnsignedLongMask(generation));
    const RawFrame trigger = own_innermost_frame();
    g_marks.trigger_code.store(trigger.code, std::memory_order_relaxed);
    g_marks.trigger_instruction.store(trigger.instruction, std::memory_order_relaxed);
    g_marks.collector_tid.store(begins ? current_tid() : 0, std::memory_order_release);
    g_marks.record(begins ? kSpanBegin : kSpanEnd, std::min(value, kGenerations - 1));
  }
  Py_RETURN_NONE;
}

PyObject* call_timed(PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  if (count < 2) return PyErr_Format(PyExc_TypeError, "needs an activity and a function");
  const auto activity = static_cast<uint32_t>(PyLong_AsUnsignedLongMask(arguments[0]));
  g_marks.record(kSpanBegin, activity);
  PyObject* result =
      PyObject_Vectorcall(arguments[1], arguments + 2, static_cast<size_t>(count - 2), keywords);
  g_marks.record(kSpanEnd, activity);
  return result;
}

PyObject* call_awaiting(PyObject*, PyObject* const* arguments, Py_ssize_t count,
                        PyObject* keywords) {
  if (count < 3) return PyErr_Format(PyExc_TypeError, "needs two functions and their argument");
  PyObject* pid = PyObject_CallOneArg(arguments[0], arguments[2]);
  if (pid == nullptr) return nullptr;
  g_marks.record(kAwaitsWorker, PyLong_Check(pid) ? PyLong_AsUnsignedLongMask(pid) : 0);
  Py_DECREF(pid);
  PyObject* result =
      PyObject_Vectorcall(arguments[1], arguments + 2, static_cast<size_t>(count - 2), keywords);
  g_marks.record(kAwaitsWorker, 0);
  return result;
}

PyObject* call_then(PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  if (count < 2) return PyErr_Format(PyExc_TypeError, "needs two functions");
  PyObject* result =
      PyObject_Vectorcall(arguments[1], arguments + 2, static_cast<size_t>(count - 2), keywords);
  if (result == nullptr) return nullptr;
  PyObject* ignored = PyObject_CallOneArg(arguments[0], result);
  if (ignored == nullptr) Py_CLEAR(result);
  Py_XDECREF(ignored);
  return result;
}

// The first function gets the positional arguments too.
PyObject* call_after(PyObject*, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) {
  if (count < 2) return PyErr_Format(PyExc_TypeError, "needs two functions");
  const auto rest = static_cast<size_t>(count - 2);
  PyObject* ignored = PyObject_Vectorcall(arguments[0], arguments + 2, rest, nullptr);
  if (ignored == nullptr) return nullptr;
  Py_DECREF(ignored);
  return PyObject_Vectorcall(arguments[1], arguments + 2, rest, keywords);
}

// What a signal handler or another thread raised while one of our fork handlers ran on this thread.
thread_local PyObject* t_interruption = nullptr;
// How deep the stack was where that fork was called.
thread_local int t_forking_depth = 0;
// How often `resend_after_fork` has been registered, and how many of those calls are yet to come.
std::atomic<int> g_resenders{0};
thread_local int t_resenders_to_come = 0;
std::atomic<unsigned long> g_main_thread{0};

int stack_depth() {
  int depth = 0;
  for (PyFrameObject* frame = PyThreadState_GetFrame(PyThreadState_Get()); frame != nullptr;
       ++depth) {
    Py_DECREF(std::exchange(frame, PyFrame_GetBack(frame)));
  }
  return depth;
}

void keep_interruption() {
  PyObject *type = nullptr, *error = nullptr, *traceback = nullptr;
  PyErr_Fetch(&type, &error, &traceback);
  PyErr_NormalizeException(&type, &error, &traceback);
  if (traceback != nullptr) PyException_SetTraceback(error, traceback);
  Py_XDECREF(type);
  Py_XDECREF(traceback);
  Py_XDECREF(std::exchange(t_interruption, error));
  t_forking_depth = stack_depth();
}

// Python runs this on the main thread alone.
int raise_interruption(void*) {
  // The fork still runs Python code: later handlers, and its warning. It would discard the error.
  const bool is_inside_fork = t_interruption != nullptr && stack_depth() > t_forking_depth;
  if (is_inside_fork && Py_AddPendingCall(raise_interruption, nullptr) == 0) return 0;
  PyObject* error = std::exchange(t_interruption, nullptr);
  if (error == nullptr) return 0;
  PyErr_SetObject(PyExceptionInstance_Class(error), error);
  Py_DECREF(error);
  return -1;
}

void call_keeping_interruption(PyObject* handler) {
  // A signal that came during the fork is handled now, and does not cut the handler short.
  if (Py_MakePendingCalls() != 0) keep_interruption();
  PyObject* result = PyObject_CallNoArgs(handler);
  if (result == nullptr) keep_interruption();
  Py_XDECREF(result);
}

PyObject* call_before_fork(PyObject*, PyObject* handler) {
  call_keeping_interruption(handler);
  t_resenders_to_come = g_resenders;
  Py_RETURN_NONE;
}

PyObject* call_after_fork(PyObject*, PyObject* handler) {
  call_keeping_interruption(handler);
  if (t_interruption != nullptr) Py_AddPendingCall(raise_interruption, nullptr);
  Py_RETURN_NONE;
}

// Off the main thread, only PyThreadState_SetAsyncExc can have raised it, and it is sent in that
// way again. Any later handler that is written in Python would lose it, so only our last one does
// this.
PyObject* resend_after_fork(PyObject*, PyObject*) {
  const unsigned long thread = PyThread_get_thread_ident();
  if (--t_resenders_to_come == 0 && t_interruption != nullptr && thread != g_main_thread) {
    PyObject* error = std::exchange(t_interruption, nullptr);
    PyThreadState_SetAsyncExc(thread, PyExceptionInstance_Class(error));
    Py_DECREF(error);
  }
  Py_RETURN_NONE;
}

PyObject* add_resender(PyObject*, PyObject* arguments) {
  PyObject* add = nullptr;
  unsigned long main_thread = 0;
  if (PyArg_ParseTuple(arguments, "Ok", &add, &main_thread) == 0) return nullptr;
  g_main_thread = main_thread;
  PyObject* result = PyObject_CallNoArgs(add);
  if (result != nullptr) ++g_resenders;
  return result;
}

struct ThreadStart {
  std::string name;
  PyObject* function;
  std::promise<uint32_t> tid;
};

// Not noexcept: at exit the interpreter ends the thread by forced unwinding.
void run_thread(void* argument) {
  PyObject* function = nullptr;
  {
    const std::unique_ptr<ThreadStart> start(static_cast<ThreadStart*>(argument));
    function = start->function;
    pthread_setname_np(pthread_self(), start->name.c_str());
    start->tid.set_value(current_tid());
  }
  const PyGILState_STATE state = PyGILState_Ensure();
  PyObject* result = PyObject_CallNoArgs(function);
  if (result == nullptr) PyErr_WriteUnraisable(function);
  Py_XDECREF(result);
  Py_DECREF(function);
  PyGILState_Release(state);
}

}  // namespace

PyMethodDef g_callbacks[] = {
    {"on_collection", on_collection, METH_VARARGS, nullptr},
    {"mark_step", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(mark_step)),
     METH_FASTCALL, nullptr},
    {"call_timed", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_timed)),
     METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"call_awaiting", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_awaiting)),
     METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"call_then", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_then)),
     METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"call_after", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_after)),
     METH_FASTCALL | METH_KEYWORDS, nullptr},
    {"call_before_fork", call_before_fork, METH_O, nullptr},
    {"call_after_fork", call_after_fork, METH_O, nullptr},
    {"resend_after_fork", resend_after_fork, METH_NOARGS, nullptr},
    {"add_resender", add_resender, METH_VARARGS, nullptr},
    {},
};

void forget_interruption() { t_interruption = nullptr; }

uint32_t start_python_thread(const std::string& name, PyObject* function) {
  auto* start = new ThreadStart{name, Py_NewRef(function), {}};
  std::future<uint32_t> tid = start->tid.get_future();
  const AllSignalsBlocked blocked;
  if (PyThread_start_new_thread(run_thread, start) == static_cast<unsigned long>(-1)) {
    Py_DECREF(function);
    delete start;
    throw std::runtime_error("cannot start a thread");
  }
  return tid.get();
}

}  // namespace gilmon
