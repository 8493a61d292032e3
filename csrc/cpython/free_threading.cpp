// clang-format off
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
#ifdef Py_GIL_DISABLED
#include <internal/pycore_gil.h>
#include <internal/pycore_moduleobject.h>
#endif
// clang-format on

#include "cpython/free_threading.h"

#include <dlfcn.h>
#include <link.h>

#include <climits>
#include <stdexcept>

namespace gilmon {

std::vector<uintptr_t> words_of_spin(SafeMemory& memory, const Awaited& spin) {
  // Enough for the hook's frame and its caller's.
  std::vector<uintptr_t> words(48);
  const size_t size = memory.read_some(spin.address, words.data(), words.size() * sizeof(void*));
  words.resize(size / sizeof(void*));
  return words;
}

bool is_python_lock(FrameReader& frames, const Awaited& parked) {
  return parked.is_semaphore || frames.as_lock(parked.address - sizeof(PyObject)).has_value();
}

#ifndef Py_GIL_DISABLED

const Interpreter& this_interpreter() { return kCPython; }
bool is_free_threaded_build() { return false; }
bool can_do_without_gil() { return false; }
bool gil_is_disabled() { return false; }
bool needs_gil(void*) { return false; }
ThreadStatus status_of(SafeMemory&, const PythonThread& thread) {
  return {thread, true, false, {}};
}

#else

namespace {

constexpr int kAttached = 1, kSuspended = 2;
constexpr uintptr_t kInactiveSection = 1, kSectionOfTwo = 2;

std::atomic<_gil_runtime_state*> g_gil{nullptr};
// The runtime's state, which has the events on which a stop waits for its laggards.
uintptr_t g_runtime = 0, g_runtime_size = 0;
// Queues, events and futures wait in there, on a lock that nobody owns.
uintptr_t g_condition_wait = 0;

int gil_requests(const _gil_runtime_state& gil) {
  return __atomic_load_n(&gil.enabled, __ATOMIC_RELAXED);
}

PyObject* call_in_sys(const char* name) {
  PyObject* function = PySys_GetObject(name);
  return function != nullptr ? PyObject_CallNoArgs(function) : nullptr;
}

// An early field of the interpreter's state points to its GIL, which is further on in that state.
_gil_runtime_state* find_gil() {
  PyObject* seconds = call_in_sys("getswitchinterval");
  const double microseconds = seconds != nullptr ? 1e6 * PyFloat_AsDouble(seconds) : 0;
  Py_XDECREF(seconds);
  PyErr_Clear();
  constexpr size_t kEarly = 256;
  const uintptr_t interpreter = address_of(PyInterpreterState_Main());
  for (size_t offset = 0; offset < kEarly; offset += sizeof(void*)) {
    auto* gil = *reinterpret_cast<_gil_runtime_state**>(interpreter + offset);
    const bool is_inside =
        address_of(gil) > interpreter && address_of(gil) - g_runtime < g_runtime_size - sizeof *gil;
    if (is_inside && std::abs(static_cast<double>(gil->interval) - microseconds) < 1 &&
        (gil->locked | 1) == 1 && gil_requests(*gil) >= gil->locked) {
      return gil;
    }
  }
  return nullptr;
}

void learn_layout() {
  if (g_gil != nullptr) return;
  Dl_info place{};
  void* symbol = nullptr;
  if (dladdr1(PyInterpreterState_Main(), &place, &symbol, RTLD_DL_SYMENT) == 0 || !symbol) return;
  g_runtime = address_of(place.dli_saddr);
  g_runtime_size = static_cast<const ElfW(Sym)*>(symbol)->st_size;
  g_gil = find_gil();
}

// The reference is kept, so that no other code gets the address.
uintptr_t code_of_condition_wait() {
  PyObject* object = PyImport_ImportModule("threading");
  for (const char* name : {"Condition", "wait", "__code__"}) {
    if (object != nullptr) Py_SETREF(object, PyObject_GetAttrString(object, name));
  }
  PyErr_Clear();
  return address_of(object);
}

std::array<pthread_cond_t*, 2> idle_gil() {
  return {&g_gil.load()->cond, &g_gil.load()->switch_cond};
}

bool is_on_own_stack(uintptr_t address) {
  constexpr uintptr_t kFewFrames = 4096;
  return address - address_of(__builtin_frame_address(0)) < kFewFrames;
}

// A thread that parks has this on its stack. The argument of a mutex points to a time by which the
// thread is owed its turn; an event has none, and a SimpleQueue's points to an empty place.
struct Parking {
  uintptr_t argument;
  uintptr_t address;
  // The semaphore follows.
  bool is_for_mutex() const {
    return is_on_own_stack(argument) && *reinterpret_cast<const int64_t*>(argument) != 0;
  }
};

Awaited awaited(const void* own_thread_state, const void* semaphore, bool is_timed) {
  if (!gil_is_disabled()) return {};
  const auto* state = static_cast<const PyThreadState*>(own_thread_state);
  // A thread that spins on a lock stays attached, and one in os.sched_yield() does not.
  if (semaphore == nullptr && PyThreadState_GetUnchecked() == nullptr) return {};
  Awaited lock{kAwaitsLock, address_of(semaphore), false, true};
  if (is_on_own_stack(address_of(semaphore))) {
    const Parking& parking = static_cast<const Parking*>(semaphore)[-1];
    if (state != nullptr && parking.address == address_of(&state->state)) return {kStopped};
    if (parking.argument == 0 && is_timed && parking.address - g_runtime < g_runtime_size) {
      return {kAwaitsLaggards};
    }
    if (!parking.is_for_mutex()) return {};
    lock = {kAwaitsLock, parking.address};
  }
  return state == nullptr || innermost_code(state) == g_condition_wait ? Awaited{} : lock;
}

}  // namespace

bool is_free_threaded_build() { return true; }

bool can_do_without_gil() {
  learn_layout();
  if (const _gil_runtime_state* gil = g_gil) return gil_requests(*gil) != INT_MAX;
  PyObject* enabled = call_in_sys("_is_gil_enabled");
  Py_XDECREF(enabled);
  PyErr_Clear();
  return enabled == Py_False;
}

const Interpreter& this_interpreter() {
  if (!can_do_without_gil()) return kCPython;
  if (g_gil == nullptr) {
    throw std::runtime_error("this free-threaded Python is not laid out as gilmon expects");
  }
  static Interpreter free_threaded = kCPython;
  if (free_threaded.awaited == nullptr) {
    g_condition_wait = code_of_condition_wait();
    free_threaded.idle_gil = idle_gil;
    free_threaded.awaited = awaited;
  }
  return free_threaded;
}

bool gil_is_disabled() {
  const _gil_runtime_state* gil = g_gil;
  return gil != nullptr && gil_requests(*gil) == 0;
}

bool needs_gil(void* module) {
  if (!PyModule_Check(static_cast<PyObject*>(module))) return false;
#if PY_VERSION_HEX >= 0x030F0000
  return static_cast<PyModuleObject*>(module)->md_requires_gil;
#else
  return static_cast<PyModuleObject*>(module)->md_gil == Py_MOD_GIL_USED;
#endif
}

ThreadStatus status_of(SafeMemory& memory, const PythonThread& thread) {
  int state = 0;
  uintptr_t section = 0;
  memory.read(thread.state + offsetof(PyThreadState, state), state);
  memory.read(thread.state + offsetof(PyThreadState, critical_section), section);
  ThreadStatus status{thread, state == kAttached, state == kSuspended, {}};
  // A thread that detaches lets go of all its sections, and takes each back as it returns to it.
  constexpr size_t kMostLocks = 16;
  while (section != 0 && (section & kInactiveSection) == 0 && status.locks.size() < kMostLocks) {
    PyCriticalSection2 two;
    if (!memory.read(section & ~kSectionOfTwo, two)) break;
    status.locks.push_back(address_of(two._cs_base._cs_mutex));
    if ((section & kSectionOfTwo) != 0) status.locks.push_back(address_of(two._cs_mutex2));
    section = two._cs_base._cs_prev;
  }
  return status;
}

#endif

}  // namespace gilmon
