// Turns the interpreter's calls on the GIL's two condition variables into events.
#pragma once

#include <pthread.h>

#include <cstdint>

#include "hooks/pause_log.h"

namespace gilmon {

// What the hooks need of an interpreter. The sanitizer tests supply a GIL of their own.
struct Interpreter {
  const void* address_in_module;
  void (*release_and_reacquire)();
  const void* (*own_thread_state)();
  // Of the calling thread's frames. Zero while it holds the GIL, when they may be half built.
  uint32_t (*fingerprint)(const void* own_thread_state);
  // Given the two condition variables, the mutex that guards them; null if they are not a GIL's.
  pthread_mutex_t* (*adopt_gil)(pthread_cond_t* released, pthread_cond_t* acquired);
  // With that mutex held: the id of the thread that has the GIL, or zero.
  uint32_t (*holder)();

  // The rest are only for an interpreter whose GIL is off.
  // The two condition variables, since no self-test can release that GIL.
  std::array<pthread_cond_t*, 2> (*idle_gil)() = nullptr;
  // What the calling thread is about to wait for. The semaphore is null for a spin.
  Awaited (*awaited)(const void* own_thread_state, const void* semaphore, bool is_timed) = nullptr;
};

// With the GIL held. Throws, leaving nothing patched, if the hooks do not see this GIL.
// They record nothing at first. The hooks on locks are installed, removed and switched on and off
// with them. `interpreter` must outlive them.
void install_hooks(const Interpreter& interpreter);

// With the GIL held. When it returns, no hook is recording.
void remove_hooks();

// From any thread: switches the recording off or on while the hooks stay in.
void set_hooks_recording(bool recording);

// Null unless the hooks are installed.
pthread_mutex_t* gil_mutex();

// Takes no lock, so it is safe in the child of a fork.
void mute_hooks();

}  // namespace gilmon
