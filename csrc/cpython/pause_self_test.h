// Stages a wait for an object's lock and a stop of the world, to see that the private layout of a
// free-threaded CPython is what the hooks and the sampler take it to be.
#pragma once

#include "cpython/free_threading.h"

namespace gilmon {

// With the hooks in and the thread attached. Null if all was seen, and otherwise what was not. A
// process that has passed once is not tested again.
const char* test_pauses();

}  // namespace gilmon
