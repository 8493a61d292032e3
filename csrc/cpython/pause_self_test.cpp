// clang-format off
#include <Python.h>
// clang-format on

#include "cpython/pause_self_test.h"

#include <algorithm>
#include <thread>

#include "worker.h"

namespace gilmon {

#ifndef Py_GIL_DISABLED

const char* test_pauses() { return nullptr; }

#else

namespace {

// While the GIL is on for some import, no pause can be staged.
template <typename Condition>
bool comes_true(Condition condition) {
  constexpr int kMostLooks = 20000;
  for (int look = 0; look < kMostLooks && gil_is_disabled(); ++look) {
    if (condition()) return true;
    Wakeup().wait(50 * kMicrosecond);
  }
  return false;
}

template <typename Condition>
bool someone_waits(Condition is_wanted) {
  const std::vector<PausedThread> paused = g_pauses.paused();
  return std::any_of(paused.begin(), paused.end(), is_wanted);
}

// At exit the interpreter may end the calling thread by forced unwinding.
struct Helper {
  std::thread thread;
  ~Helper() {
    if (thread.joinable()) thread.detach();
  }
};

// Runs `own` while another thread, which is attached, runs `theirs`.
template <typename Theirs, typename Own>
void beside(Theirs theirs, Own own) {
  std::promise<void> attached;
  PyThreadState* state = PyEval_SaveThread();
  Helper helper;
  try {
    const AllSignalsBlocked blocked;
    helper.thread = std::thread([&] {
      const PyGILState_STATE ensured = PyGILState_Ensure();
      attached.set_value();
      theirs();
      PyGILState_Release(ensured);
    });
  } catch (const std::system_error&) {
    PyEval_RestoreThread(state);
    return;
  }
  attached.get_future().wait();
  PyEval_RestoreThread(state);
  own();
  state = PyEval_SaveThread();
  helper.thread.join();
  PyEval_RestoreThread(state);
}

bool sees_own_section() {
  PyObject* list = PyList_New(0);
  if (list == nullptr) return false;
  SafeMemory memory;
  PyCriticalSection section;
  PyCriticalSection_Begin(&section, list);
  const ThreadStatus status = status_of(memory, {address_of(PyThreadState_Get()), 0, 0});
  PyCriticalSection_End(&section);
  const uintptr_t lock = address_of(&list->ob_mutex);
  Py_DECREF(list);
  return status.is_attached && !status.locks.empty() && status.locks.front() == lock;
}

bool sees_a_parked_thread() {
  PyMutex mutex{};
  PyMutex_Lock(&mutex);
  bool is_seen = false;
  beside([&] { PyMutex_Lock(&mutex); },
         [&] {
           // Detached, so that a stop of the world does not wait for us while we wait for it.
           PyThreadState* state = PyEval_SaveThread();
           is_seen = comes_true([&] {
             return someone_waits([&](const PausedThread& thread) {
               return thread.awaited.address == address_of(&mutex);
             });
           });
           PyMutex_Unlock(&mutex);
           PyEval_RestoreThread(state);
         });
  return is_seen;
}

// A stop that another thread has asked for does as well.
bool sees_a_stop() {
  bool is_seen = false;
  const auto awaits_us = [](const PausedThread& thread) {
    return thread.awaited.kind == kAwaitsLaggards;
  };
  beside([&] { is_seen = comes_true([&] { return someone_waits(awaits_us); }); },
         [] {
           PyObject* stopping = PySys_GetObject("_current_exceptions");
           PyObject* result = stopping != nullptr ? PyObject_CallNoArgs(stopping) : nullptr;
           Py_XDECREF(result);
         });
  return is_seen;
}

uint64_t switches_of_gil() {
  SafeMemory memory;
  return read_gil(memory).value_or(GilState{}).switches;
}

const char* first_failure() {
  if (!sees_own_section()) return "the self-test did not see who holds an object's lock";
  if (!sees_a_parked_thread()) return "the self-test did not see a thread wait for a lock";
  if (!sees_a_stop()) return "the self-test did not see a stop of the world";
  return nullptr;
}

}  // namespace

const char* test_pauses() {
  static bool has_passed = false;
  if (has_passed) return nullptr;
  const uint64_t gil_switches = switches_of_gil();
  const char* failure = first_failure();
  PyErr_Clear();
  has_passed = failure == nullptr;
  // An import in another thread had the GIL on meanwhile, so a failure says nothing.
  const bool is_spoilt = !gil_is_disabled() || switches_of_gil() != gil_switches;
  return is_spoilt ? nullptr : failure;
}

#endif

}  // namespace gilmon
