// clang-format off
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
#undef HAVE_STD_ATOMIC  // As in python_frames.cpp.
#include <internal/pycore_gil.h>
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interp_structs.h>
#else
#include <internal/pycore_gc.h>
#endif
// clang-format on

#include "cpython/runtime.h"

#include <dlfcn.h>

#include <stdexcept>
#include <thread>

#include "os/clock.h"

namespace gilmon {
namespace {

uintptr_t g_gil = 0;
uintptr_t g_interpreter_state = 0;
[[maybe_unused]] uintptr_t g_main_interpreter_slot = 0;
// Offsets in the interpreter's state.
size_t g_newest_thread_at = 0, g_collector_at = 0;
// Which word of a condition variable counts those who wait on it, in eighths.
std::optional<size_t> g_sleepers_word;
constexpr uint32_t kPerSleeper = 8;
using ConditionWords = std::array<uint32_t, sizeof(pthread_cond_t) / sizeof(uint32_t)>;

size_t offset_of_pointer(uintptr_t object, const void* wanted) {
  constexpr size_t kReach = 1 << 16;
  SafeMemory memory;
  for (size_t offset = 0; offset < kReach; offset += sizeof wanted) {
    uintptr_t word = 0;
    if (memory.read(object + offset, word) && word == address_of(wanted)) return offset;
  }
  throw std::runtime_error("the interpreter is not laid out as gilmon expects");
}

// glibc's count is private, and moved in 2.41. So a thread waits, and we see what changes.
std::optional<size_t> find_sleepers_word() {
  pthread_cond_t condition = PTHREAD_COND_INITIALIZER;
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  bool is_asleep = false, may_go = false;
  std::thread sleeper([&] {
    pthread_mutex_lock(&mutex);
    is_asleep = true;
    while (!may_go) pthread_cond_wait(&condition, &mutex);
    pthread_mutex_unlock(&mutex);
  });
  ConditionWords during{}, after{};
  for (bool has_seen = false; !has_seen; std::this_thread::yield()) {
    pthread_mutex_lock(&mutex);
    has_seen = may_go = is_asleep;
    memcpy(during.data(), &condition, sizeof during);
    pthread_mutex_unlock(&mutex);
  }
  pthread_cond_signal(&condition);
  sleeper.join();
  memcpy(after.data(), &condition, sizeof after);
  for (size_t word = 0; word < during.size(); ++word) {
    if (during[word] == kPerSleeper && after[word] == 0) return word;
  }
  return std::nullopt;
}

template <typename Value, typename Field>
Value plain(const Field& field) {
  static_assert(sizeof(Value) == sizeof(Field));
  Value value;
  memcpy(&value, &field, sizeof value);
  return value;
}

}  // namespace

pthread_mutex_t* adopt_gil(pthread_cond_t* released, pthread_cond_t* acquired) {
  auto* gil = reinterpret_cast<_gil_runtime_state*>(address_of(released) -
                                                    offsetof(_gil_runtime_state, cond));
  if (acquired != &gil->switch_cond) return nullptr;
  g_gil = address_of(gil);
  g_interpreter_state = address_of(PyInterpreterState_Get());
  return &gil->mutex;
}

bool knows_the_gil() { return g_gil != 0; }

void learn_runtime() {
  if (g_collector_at != 0) return;
  g_sleepers_word = find_sleepers_word();
#if PY_VERSION_HEX < 0x030B0000
  // The newest interpreter comes first, and the main one next.
  const uintptr_t runtime = address_of(dlsym(RTLD_DEFAULT, "_PyRuntime"));
  g_main_interpreter_slot =
      runtime + offset_of_pointer(runtime, PyInterpreterState_Head()) + sizeof(void*);
#endif
  // Only the head of the list points to a state that has never run.
  PyThreadState* newest = PyThreadState_New(PyInterpreterState_Get());
  g_newest_thread_at = offset_of_pointer(g_interpreter_state, newest);
  PyThreadState_Clear(newest);
  PyThreadState_Delete(newest);

  PyObject* collector = PyImport_ImportModule("gc");
  if (collector == nullptr) throw std::runtime_error("there is no gc module");
  const PyObject* callbacks = PyDict_GetItemString(PyModule_GetDict(collector), "callbacks");
  Py_DECREF(collector);
  g_collector_at =
      offset_of_pointer(g_interpreter_state, callbacks) - offsetof(_gc_runtime_state, callbacks);
}

std::optional<GilState> read_gil(SafeMemory& memory) {
  _gil_runtime_state gil;
  if (memory.read_some(g_gil + memory.target.shift, &gil, sizeof gil) != sizeof gil) {
    return std::nullopt;
  }
  GilState state{plain<int>(gil.locked) == 1, plain<uintptr_t>(gil.last_holder), gil.switch_number,
                 static_cast<int64_t>(gil.interval & UINT32_MAX) * kMicrosecond, std::nullopt};
  if (g_sleepers_word) {
    state.sleepers = plain<ConditionWords>(gil.cond)[*g_sleepers_word] / kPerSleeper;
  }
  return state;
}

bool is_inside_gil(uintptr_t address, const Target& target) {
  return address - target.shift - g_gil < sizeof(_gil_runtime_state);
}

bool is_wait_for_gil(uintptr_t futex, const Target& target) {
  return futex - target.shift - g_gil - offsetof(_gil_runtime_state, cond) < sizeof(pthread_cond_t);
}

uintptr_t address_of_last_holder() { return g_gil + offsetof(_gil_runtime_state, last_holder); }

uintptr_t main_interpreter(SafeMemory& memory) {
#if PY_VERSION_HEX < 0x030B0000
  if (memory.target.is_other()) {  // It is on the heap.
    uintptr_t interpreter = 0;
    memory.read(g_main_interpreter_slot + memory.target.shift, interpreter);
    return interpreter;
  }
#endif
  return g_interpreter_state + memory.target.shift;
}

uintptr_t newest_thread_state(SafeMemory& memory) {
  if (!memory.target.is_other()) {
    // Reads one field, and the main interpreter outlives the recording.
    return address_of(
        PyInterpreterState_ThreadHead(reinterpret_cast<PyInterpreterState*>(g_interpreter_state)));
  }
  uintptr_t state = 0;
  memory.read(main_interpreter(memory) + g_newest_thread_at, state);
  return state;
}

std::optional<uint32_t> collected_generation(SafeMemory& memory) {
  _gc_runtime_state collector;
  constexpr size_t kSize = offsetof(_gc_runtime_state, garbage);
  if (memory.read_some(main_interpreter(memory) + g_collector_at, &collector, kSize) != kSize ||
      collector.collecting != 1) {
    return std::nullopt;
  }
  // A collection clears the counts of the generations that it takes in, and raises the next. Their
  // names differ between releases, but they always follow the same field.
  constexpr size_t kAlignment = alignof(gc_generation);
  constexpr size_t kEnd = offsetof(_gc_runtime_state, debug) + sizeof collector.debug;
  gc_generation generations[3];
  memcpy(generations,
         reinterpret_cast<char*>(&collector) + (kEnd + kAlignment - 1) / kAlignment * kAlignment,
         sizeof generations);
  return generations[1].count != 0 ? 0 : generations[2].count != 0 ? 1 : 2;
}

}  // namespace gilmon
