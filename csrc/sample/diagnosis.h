// Says in words where every thread stands.
#pragma once

#include <set>

#include "sample/lock_owners.h"
#include "sample/stack_reader.h"
#include "sample/thread_registry.h"

namespace gilmon {

// With the GIL off, what the holder holds up is a stop of the world.
enum class Hindrance { kGil, kLaggard, kRequester };

struct Contenders {
  uint32_t holder;  // Zero if the GIL is free.
  std::vector<uint32_t> waiters;
  // The last native stack that was sampled on the CPU in this hold.
  std::vector<NativeFrame> holder_frames;
  Hindrance hindrance = Hindrance::kGil;
};

struct Standing {
  Contenders gil;
  LockOwners owners;
  // Known to be blocked on one of Python's locks.
  std::set<uint32_t> on_locks;
};

std::string describe(const Standing& standing, StackReader& reader, const ThreadRegistry& threads);
std::string label(uint32_t tid, const ThreadRegistry& threads);

std::string seconds(int64_t nanoseconds);
// The symptoms of a hang.
std::string long_hold(const Contenders& contenders, int64_t nanoseconds);
std::string long_deadlock(int64_t nanoseconds);

}  // namespace gilmon
