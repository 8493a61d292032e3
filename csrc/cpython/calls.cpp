#include "cpython/calls.h"

#include <frameobject.h>

#include <map>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "cpython/python_frames.h"
#include "hooks/marks.h"

namespace gilmon {
namespace {

std::string text_attribute(void* object, const char* name) {
  PyObject* value = PyObject_GetAttrString(static_cast<PyObject*>(object), name);
  const char* text = value != nullptr && PyUnicode_Check(value) ? PyUnicode_AsUTF8(value) : nullptr;
  std::string result = text != nullptr ? text : "?";
  Py_XDECREF(value);
  PyErr_Clear();
  return result;
}

// What a C callable is called, and an address that stands for it while `keep_alive` lives. None of
// this runs the program's own code.
struct Callee {
  const void* identity;
  const char* name;
  PyObject* keep_alive;
};

Callee identify(PyObject* callable) {
  const PyMethodDef* method = nullptr;
  if (PyCFunction_Check(callable)) method = reinterpret_cast<PyCFunctionObject*>(callable)->m_ml;
  if (Py_IS_TYPE(callable, &PyMethodDescr_Type)) {
    method = reinterpret_cast<PyMethodDescrObject*>(callable)->d_method;
  }
  if (method != nullptr) return {method->ml_name, method->ml_name, nullptr};
  auto* type =
      PyType_Check(callable) ? reinterpret_cast<PyTypeObject*>(callable) : Py_TYPE(callable);
  return {type, type->tp_name, reinterpret_cast<PyObject*>(type)};
}

// The tree of call paths, and where each thread stands in it.
class CallTree {
 public:
  explicit CallTree(RecordQueue& records) : records_(records) {}
  ~CallTree() {
    for (PyObject* object : kept_alive_) Py_DECREF(object);
  }
  CallTree(const CallTree&) = delete;
  CallTree& operator=(const CallTree&) = delete;

  void enter_python(PyFrameObject* frame) {
    Path& path = paths_[current_tid()];
    PyFrameObject* caller = PyFrame_GetBack(frame);
    catch_up(path, caller);
    push_python(path, frame, caller);
    Py_XDECREF(caller);
    mark(path, kCallEnter);
  }

  void leave_python(PyFrameObject* frame) {
    Path& path = paths_[current_tid()];
    catch_up(path, frame);
    if (!path.calls.empty() && path.calls.back().is_native) path.interrupted = true;
    while (!path.calls.empty() && path.calls.back().frame == frame) path.calls.pop_back();
    mark(path, kCallLeave);
    if (path.calls.empty()) paths_.erase(current_tid());
  }

  void enter_native(PyFrameObject* frame, PyObject* callable) {
    Path& path = paths_[current_tid()];
    catch_up(path, frame);
    const Callee callee = identify(callable);
    const uint32_t id = node(path, frame, callee.identity, callee.keep_alive,
                             [&](Note& note) { note.text("function", callee.name); });
    path.calls.push_back({frame, id, true});
    mark(path, kCallEnter);
  }

  void leave_native() {
    Path& path = paths_[current_tid()];
    if (path.calls.empty() || !path.calls.back().is_native) return;
    path.calls.pop_back();
    mark(path, kCallLeave);
  }

  // The thread ran unobserved for a while.
  void lose_track() {
    if (!paths_.empty()) paths_.clear();
  }

  std::unordered_map<PyThreadState*, Py_tracefunc> chained;

 private:
  struct Call {
    PyFrameObject* frame;  // Only compared. For a C call, the frame that made it.
    uint32_t node;
    bool is_native;
  };
  struct Path {
    std::vector<Call> calls;
    bool interrupted = true;
  };

  void mark(Path& path, MarkKind kind) {
    if (path.interrupted && !g_marks.record(kCallsLost, 0)) return;
    path.interrupted = !g_marks.record(kind, path.calls.empty() ? 0 : path.calls.back().node);
  }

  // Rebuilds the path from the real frames if it does not end in `frame`: calls were under way
  // before we began, or a greenlet switched stacks.
  void catch_up(Path& path, PyFrameObject* frame) {
    if ((path.calls.empty() ? nullptr : path.calls.back().frame) == frame) return;
    path = {};
    std::vector<PyFrameObject*> frames;
    Py_XINCREF(frame);
    for (; frame != nullptr; frame = PyFrame_GetBack(frame)) frames.push_back(frame);
    for (size_t i = frames.size(); i-- > 0;) {
      push_python(path, frames[i], i + 1 < frames.size() ? frames[i + 1] : nullptr);
    }
    for (PyFrameObject* owned : frames) Py_DECREF(owned);
  }

  void push_python(Path& path, PyFrameObject* frame, PyFrameObject* caller) {
    PyCodeObject* code = PyFrame_GetCode(frame);
    const uint32_t id =
        node(path, caller, code, reinterpret_cast<PyObject*>(code), [&](Note& note) {
          note.text("function", text_attribute(code, "co_name"))
              .text("file", text_attribute(code, "co_filename"))
              .number("first_line", code->co_firstlineno);
        });
    Py_DECREF(code);
    path.calls.push_back({frame, id, false});
  }

  // Zero once the tree is full, which leaves that time to the samples.
  template <typename Describe>
  uint32_t node(const Path& path, PyFrameObject* caller, const void* callee, PyObject* keep_alive,
                Describe describe) {
    constexpr size_t kMaxNodes = 1 << 18;
    const uint32_t parent = path.calls.empty() ? 0 : path.calls.back().node;
    const auto key = std::tuple(parent, caller != nullptr ? last_instruction(caller) : 0, callee);
    if (const auto found = nodes_.find(key); found != nodes_.end()) return found->second;
    // In the child of a fork marks are off, and the queued records may be locked for good.
    if (nodes_.size() == kMaxNodes || !g_marks.enabled) return 0;
    const uint32_t id = nodes_[key] = records_.new_id();
    if (keep_alive != nullptr) kept_alive_.push_back(Py_NewRef(keep_alive));
    Note note("call");
    note.number("id", id).number("parent", parent);
    note.number("line", caller != nullptr ? PyFrame_GetLineNumber(caller) : 0);
    describe(note);
    records_.add(note);
    return id;
  }

  RecordQueue& records_;
  std::map<std::tuple<uint32_t, int, const void*>, uint32_t> nodes_;
  std::unordered_map<uint32_t, Path> paths_;
  std::vector<PyObject*> kept_alive_;
};

CallTree* g_tree = nullptr;

// Looking at frames makes objects. A collection could then run code that lets another thread in.
template <typename Update>
void update_tree(Update update) {
  if (g_tree == nullptr) return;
  if (g_marks.in_own_work()) return g_tree->lose_track();  // An export makes millions of calls.
  const int collecting = PyGC_Disable();
  try {
    update(*g_tree);
  } catch (const std::bad_alloc&) {
    g_tree->lose_track();
  }
  if (collecting != 0) PyGC_Enable();
}

int on_profile_event(PyObject* argument, PyFrameObject* frame, int what, PyObject* detail) {
  const Py_tracefunc next = g_tree != nullptr ? g_tree->chained[PyThreadState_Get()] : nullptr;
  update_tree([&](CallTree& tree) {
    if (what == PyTrace_CALL) tree.enter_python(frame);
    if (what == PyTrace_RETURN) tree.leave_python(frame);
    if (what == PyTrace_C_CALL) tree.enter_native(frame, detail);
    if (what == PyTrace_C_RETURN || what == PyTrace_C_EXCEPTION) tree.leave_native();
  });
  return next != nullptr ? next(argument, frame, what, detail) : 0;
}

void* const kOurProfileFunction = reinterpret_cast<void*>(&on_profile_event);

template <typename Visit>
void for_each_thread(Visit visit) {
  for (PyThreadState* state = PyInterpreterState_ThreadHead(PyInterpreterState_Get());
       state != nullptr; state = PyThreadState_Next(state)) {
    visit(state);
  }
}

template <typename Update>
PyObject* on_monitoring_event(Update update) {
  update_tree([&](CallTree& tree) {
    if (PyFrameObject* frame = PyEval_GetFrame()) update(tree, frame);
  });
  Py_RETURN_NONE;
}

PyObject* on_python_enter(PyObject*, PyObject* const*, Py_ssize_t) {
  return on_monitoring_event(
      [](CallTree& tree, PyFrameObject* frame) { tree.enter_python(frame); });
}

PyObject* on_python_leave(PyObject*, PyObject* const*, Py_ssize_t) {
  return on_monitoring_event(
      [](CallTree& tree, PyFrameObject* frame) { tree.leave_python(frame); });
}

// The callable of a call event; null for a Python function, which has events of its own.
PyObject* native_callable(PyObject* const* arguments, Py_ssize_t count) {
  if (count < 3) return nullptr;
  PyObject* callable = arguments[2];
  if (PyMethod_Check(callable)) callable = PyMethod_GET_FUNCTION(callable);
  return PyFunction_Check(callable) ? nullptr : callable;
}

PyObject* on_call(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return on_monitoring_event([&](CallTree& tree, PyFrameObject* frame) {
    if (PyObject* callable = native_callable(arguments, count)) tree.enter_native(frame, callable);
  });
}

PyObject* on_native_leave(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return on_monitoring_event([&](CallTree& tree, PyFrameObject*) {
    if (native_callable(arguments, count) != nullptr) tree.leave_native();
  });
}

PyCFunction fast_call(PyObject* (*function)(PyObject*, PyObject* const*, Py_ssize_t)) noexcept {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

}  // namespace

PyMethodDef g_monitoring_callbacks[] = {
    {"on_python_enter", fast_call(on_python_enter), METH_FASTCALL, nullptr},
    {"on_python_leave", fast_call(on_python_leave), METH_FASTCALL, nullptr},
    {"on_call", fast_call(on_call), METH_FASTCALL, nullptr},
    {"on_native_leave", fast_call(on_native_leave), METH_FASTCALL, nullptr},
    {},
};

void start_calls(RecordQueue& records) { g_tree = new CallTree(records); }

void chain_profile_functions() {
  if (g_tree == nullptr) return;
  for_each_thread([](PyThreadState* state) {
    if (profile_function(state) == kOurProfileFunction) return;
    if (g_tree->chained.count(state) != 0) g_tree->lose_track();
    g_tree->chained[state] =
        reinterpret_cast<Py_tracefunc>(swap_profile_function(state, kOurProfileFunction));
  });
}

void unchain_profile_functions() {
  if (g_tree == nullptr) return;
  for_each_thread([](PyThreadState* state) {
    if (profile_function(state) != kOurProfileFunction) return;
    swap_profile_function(state, reinterpret_cast<void*>(g_tree->chained[state]));
  });
}

void stop_calls() {
  unchain_profile_functions();
  delete std::exchange(g_tree, nullptr);
}

}  // namespace gilmon
