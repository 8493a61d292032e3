#include "cpython/steps.h"

#include <pybind11/pybind11.h>

#include <algorithm>

#include "hooks/device_queue.h"
#include "hooks/marks.h"
#include "os/safe_memory.h"

namespace py = pybind11;

namespace gilmon {
namespace {

// The first parameter of each group is enough to tell one set of parameters from another.
uintptr_t parameters_of(py::handle optimizer) {
  static const py::handle groups = PyUnicode_InternFromString("param_groups");
  static const py::handle params = PyUnicode_InternFromString("params");
  uintptr_t sum = 0;
  for (const py::handle group : optimizer.attr(groups))
    sum += address_of(py::iter(group[params])->ptr());
  return sum;
}

// DeepSpeed steps one optimizer once for each group of parameters, with no forward pass in between.
// Each such turn counts as an optimizer of its own, and only one of several ends the training step.
uint32_t name_of(py::handle optimizer, uint64_t forward_ops) {
  static thread_local std::pair<PyObject*, uint64_t> round;
  static thread_local std::vector<uintptr_t> turns;
  const uintptr_t turn = parameters_of(optimizer);
  const std::pair this_round{optimizer.ptr(), forward_ops};
  if (this_round != round || std::count(turns.begin(), turns.end(), turn) != 0) turns.clear();
  round = this_round;
  turns.push_back(turn);
  return static_cast<uint32_t>((address_of(optimizer.ptr()) >> 4) + ((turns.size() - 1) << 24));
}

void mark(MarkKind kind, uint32_t optimizer) {
  g_marks.set_trainer(PyThreadState_Get());
  const uint32_t number = g_marks.count_step(optimizer);
  if (g_marks.is_heard) {
    g_marks.record(kCpuTime, static_cast<uint32_t>(read_clock(CLOCK_THREAD_CPUTIME_ID) / 1000));
    g_marks.record(kStepNumber, number);
  }
  if (g_marks.record(kind, optimizer)) g_device.note_step();
}

}  // namespace

PyObject* mark_step(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  if (count != 2) return PyErr_Format(PyExc_TypeError, "needs an optimizer and a count of ops");
  try {
    if (arguments[0] == Py_None) {
      mark(kStep, 0);
      Py_RETURN_NONE;
    }
    const uint32_t optimizer = name_of(arguments[0], PyLong_AsUnsignedLongLongMask(arguments[1]));
    mark(kOptimizerStep, optimizer);
    return PyLong_FromUnsignedLong(optimizer);
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const std::bad_alloc&) {
    return PyErr_NoMemory();
  }
}

}  // namespace gilmon
