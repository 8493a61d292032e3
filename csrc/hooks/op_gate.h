// Stands between torch's ops and torch.profiler, to count the ops and to mute the profiler.
//
// torch.profiler belongs to the thread that started it, does not say how much it has collected,
// and crashes if an op that began before its stop ends afterwards. So once it has started, the
// gate takes its callbacks and its state off that thread, and registers callbacks of its own that
// pass ops on. Muting is then a flag, and stopping is safe on any thread and inside any op.
//
// The extension does not link against torch: the few functions needed are looked up by name, and
// the one layout that matters is checked against the entry that the profiler itself has made.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

namespace gilmon::op_gate {

// `start` starts torch.profiler on this thread. False, with that profiler left running and
// untouched, if this torch is not laid out as expected. Throws if it lacks a function.
bool adopt(const std::function<void()>& start, uint64_t limit);

// The profiler is muted once it has been given `limit` ops in all, and hears again if the limit
// is raised. While it hears, this adds the calling thread to those that it listens to.
void set_limit(uint64_t limit);
uint64_t ops_recorded();

// The ticks at which it was muted, heard again, was muted, and so on.
std::vector<uint64_t> switches();

// Gives the profiler to the calling thread, which must then stop it. False if there is none.
bool hand_back();

}  // namespace gilmon::op_gate
