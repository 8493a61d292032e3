// Where an interpreter keeps its GIL, its threads and its collector. The places are learnt from our
// own, because they move between patch releases. They hold for any process of the same build.
#pragma once

#include <pthread.h>

#include <optional>

#include "os/safe_memory.h"

namespace gilmon {

// With the GIL held. As `Interpreter::adopt_gil`.
pthread_mutex_t* adopt_gil(pthread_cond_t* released, pthread_cond_t* acquired);
bool knows_the_gil();
// With the GIL held, after `adopt_gil`: the rest of what it takes to read another process. Throws
// if something is not where it should be.
void learn_runtime();

struct GilState {
  bool is_locked;
  uintptr_t last_holder;  // A thread state.
  uint64_t switches;      // How often a thread took it that was not the last to have it.
  int64_t switch_interval_ns;
  // The threads asleep on it. Known after `learn_runtime`, unless libc has changed its ways.
  std::optional<uint32_t> sleepers;
};
std::optional<GilState> read_gil(SafeMemory& memory);
bool is_inside_gil(uintptr_t address, const Target& target = {});
// Whether a thread that sleeps on this futex wants to take it, and not to let go of it.
bool is_wait_for_gil(uintptr_t futex, const Target& target);
// Of our own interpreter.
uintptr_t address_of_last_holder();

uintptr_t main_interpreter(SafeMemory& memory);
uintptr_t newest_thread_state(SafeMemory& memory);
// Of the collection that is under way, if one is. Only after `learn_runtime`.
std::optional<uint32_t> collected_generation(SafeMemory& memory);

}  // namespace gilmon
