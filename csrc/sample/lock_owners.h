// Finds who holds the lock on which a thread is blocked. No hook sees a free lock being taken, so
// this looks for the lock among the values in the threads' frames.
#pragma once

#include <functional>
#include <map>

#include "cpython/python_frames.h"
#include "hooks/block_log.h"

namespace gilmon {

// By a lock's address, the thread that holds it. That is known for an RLock, and for a Lock that
// was taken in a `with` statement.
using HeldLocks = std::map<uintptr_t, uint32_t>;
HeldLocks find_held_locks(FrameReader& frames);

// By blocked thread, the thread that holds its lock.
using LockOwners = std::map<uint32_t, uint32_t>;
LockOwners find_lock_owners(SafeMemory& memory, FrameReader& frames,
                            const std::vector<BlockedThread>& blocked,
                            const std::function<bool(const BlockedThread&)>& is_still_blocked);

// Threads of which each waits for the next, and the last for the first. Empty if there are none.
std::vector<uint32_t> find_cycle(const LockOwners& owners);

}  // namespace gilmon
