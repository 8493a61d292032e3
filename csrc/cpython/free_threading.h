// What gilmon knows of the private parts of a free-threaded CPython. In any other build the GIL is
// always on, and nothing else here is called.
#pragma once

#include "cpython/python_frames.h"

namespace gilmon {

// With the thread attached. It has the parts for pauses if `can_do_without_gil`.
const Interpreter& this_interpreter();

bool is_free_threaded_build();
// With the thread attached. The GIL is off, or on only while some extension is being imported.
bool can_do_without_gil();
// From any thread, once `this_interpreter` has been called.
bool gil_is_disabled();
// Whether this is a module that has not declared itself safe without the GIL.
bool needs_gil(void* module);

struct ThreadStatus {
  PythonThread thread;
  // A stop of the world waits for a thread that is attached, and suspends it.
  bool is_attached = false;
  bool is_suspended = false;
  // The addresses of the objects' locks that it holds in critical sections.
  std::vector<uintptr_t> locks;
};
ThreadStatus status_of(SafeMemory& memory, const PythonThread& thread);

// The words among which a spinning thread keeps the address of its lock, likeliest first.
std::vector<uintptr_t> words_of_spin(SafeMemory& memory, const Awaited& spin);
// Whether it is a lock that Python code can take in one thread and release in another.
bool is_python_lock(FrameReader& frames, const Awaited& parked);

}  // namespace gilmon
