// Passes the program's own CUDA and HIP calls through, to see its launches and its waits.
//
// No hook makes a call of its own: that could block, create a context, swallow the program's
// pending error or break a graph's capture. Nor is the extension linked to either runtime.
#pragma once

#include "hooks/gil_hooks.h"

namespace gilmon {

// Also hooks the libraries that Python loads from now on.
void install_device_hooks(const Interpreter& interpreter);
void remove_device_hooks();
void reset_device_hooks_after_fork();

// True once the program has launched work, or has loaded a driver that no hook leads to.
bool uses_a_device();

}  // namespace gilmon
