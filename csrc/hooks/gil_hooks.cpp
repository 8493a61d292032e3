#include "hooks/gil_hooks.h"

#include <stdexcept>

#include "hooks/block_log.h"
#include "hooks/got.h"
#include "hooks/hold_watch.h"
#include "hooks/lock_hooks.h"

namespace gilmon {
namespace {

// The hooks run under the GIL's mutex: no Python calls, allocation, I/O or blocking in them.
std::atomic<pthread_cond_t*> g_released{nullptr};  // gil->cond
std::atomic<pthread_cond_t*> g_acquired{nullptr};  // gil->switch_cond
std::atomic<void*> g_next_signal{nullptr};
std::atomic<void*> g_next_timedwait{nullptr};
const void* (*g_own_thread_state)() = nullptr;
uint32_t (*g_holder)() = nullptr;
std::atomic<pthread_mutex_t*> g_gil_mutex{nullptr};  // Set while the hooks are installed.

std::atomic<uint32_t> g_probing_tid{0};
std::array<pthread_cond_t*, 2> g_probed{};
size_t g_probed_count = 0;

void note_probe(pthread_cond_t* condition) {
  const uint32_t tid = g_probing_tid.load(std::memory_order_relaxed);
  if (tid == 0 || tid != current_tid()) return;
  if (g_probed_count < g_probed.size()) g_probed[g_probed_count] = condition;
  ++g_probed_count;
}

int on_signal(pthread_cond_t* condition) {
  if (condition == g_released.load(std::memory_order_relaxed)) {
    g_events.record_release();
  } else if (condition == g_acquired.load(std::memory_order_relaxed)) {
    g_events.record_acquire(current_tid());
  } else {
    note_probe(condition);
  }
  using Function = int (*)(pthread_cond_t*);
  return reinterpret_cast<Function>(g_next_signal.load(std::memory_order_relaxed))(condition);
}

// Not noexcept: the wait is a cancellation point, so a forced unwind may pass through.
int on_timedwait(pthread_cond_t* condition, pthread_mutex_t* mutex, const timespec* deadline) {
  const bool is_for_the_gil = condition == g_released.load(std::memory_order_relaxed);
  if (is_for_the_gil && hold_watch::g_probe_tid.load(std::memory_order_relaxed) != 0) {
    hold_watch::note_wait();
  }
  if (is_for_the_gil && g_events.record_wait(current_tid(), g_own_thread_state())) {
    // The sampler may wake on this very core. If we held the mutex then, the holder could not
    // release the GIL. To the interpreter this is a spurious wake-up, and it waits again.
    pthread_mutex_unlock(mutex);
    g_events.wait_wakeup.send();
    return pthread_mutex_lock(mutex);
  }
  using Function = int (*)(pthread_cond_t*, pthread_mutex_t*, const timespec*);
  return reinterpret_cast<Function>(g_next_timedwait.load(std::memory_order_relaxed))(
      condition, mutex, deadline);
}

ImportPatch g_signal_patch("pthread_cond_signal", reinterpret_cast<void*>(&on_signal),
                           reinterpret_cast<void*>(&pthread_cond_signal), &g_next_signal);
ImportPatch g_timedwait_patch("pthread_cond_timedwait", reinterpret_cast<void*>(&on_timedwait),
                              reinterpret_cast<void*>(&pthread_cond_timedwait), &g_next_timedwait);

// The self-test: one release and one acquire must show up as one signal on each variable.
void probe_gil(const Interpreter& interpreter) {
  g_probed_count = 0;
  g_probing_tid = current_tid();
  interpreter.release_and_reacquire();
  g_probing_tid = 0;
  if (g_probed_count != 2) {
    throw std::runtime_error("the self-test released the GIL and the hooks did not see it");
  }
}

pthread_mutex_t* find_gil(const Interpreter& interpreter) {
  if (interpreter.idle_gil != nullptr) {
    g_probed = interpreter.idle_gil();
  } else {
    probe_gil(interpreter);
  }
  pthread_mutex_t* mutex = interpreter.adopt_gil(g_probed[0], g_probed[1]);
  if (mutex == nullptr) {
    throw std::runtime_error(
        "the GIL is not laid out as in the headers that gilmon was built with");
  }
  return mutex;
}

}  // namespace

void install_hooks(const Interpreter& interpreter) {
  g_own_thread_state = interpreter.own_thread_state;
  g_holder = interpreter.holder;
  try {
    g_signal_patch.install(interpreter.address_in_module);
    g_timedwait_patch.install(interpreter.address_in_module);
    g_gil_mutex = find_gil(interpreter);
    install_lock_hooks(interpreter);
  } catch (...) {
    remove_hooks();
    throw;
  }
}

void set_hooks_recording(bool recording) {
  pthread_mutex_t* mutex = g_gil_mutex;
  if (mutex == nullptr) return;
  pthread_mutex_lock(mutex);
  recording = recording && g_gil_mutex != nullptr;
  g_events.forget_who_holds_and_waits();
  // It may never let go, and is then the one thread that matters.
  if (const uint32_t holder = recording ? g_holder() : 0) g_events.record_acquire(holder);
  g_released = recording ? g_probed[0] : nullptr;
  g_acquired = recording ? g_probed[1] : nullptr;
  g_blocks.recording = recording;
  g_pauses.recording = recording && follows_pauses();
  pthread_mutex_unlock(mutex);
}

pthread_mutex_t* gil_mutex() { return g_gil_mutex; }

void mute_hooks() {
  g_gil_mutex = nullptr;
  g_released = nullptr;
  g_acquired = nullptr;
}

void remove_hooks() {
  // The mutex waits out a hook that has already passed its check.
  pthread_mutex_t* mutex = g_gil_mutex;
  if (mutex != nullptr) pthread_mutex_lock(mutex);
  mute_hooks();
  if (mutex != nullptr) pthread_mutex_unlock(mutex);
  remove_lock_hooks();
  g_timedwait_patch.remove();
  g_signal_patch.remove();
}

}  // namespace gilmon
