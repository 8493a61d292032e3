#include "sample/lock_owners.h"

#include <algorithm>

namespace gilmon {

HeldLocks find_held_locks(FrameReader& frames) {
  std::map<uintptr_t, uint32_t> by_ident, by_key;
  const std::vector<PythonThread> threads = frames.threads();
  for (const PythonThread& thread : threads) by_ident[thread.ident] = thread.tid;
  for (const PythonThread& thread : threads) {
    const HeldValues values = frames.values(thread.state);
    for (const auto* objects : {&values.entered, &values.innermost}) {
      for (const uintptr_t object : *objects) {
        const std::optional<PythonLock> lock = frames.as_lock(object);
        if (!lock) continue;
        uint32_t owner = objects == &values.entered ? thread.tid : 0;
        if (lock->owner_ident) owner = by_ident[*lock->owner_ident];
        if (owner != 0) by_key[lock->address] = by_key[lock->semaphore] = owner;
      }
    }
  }
  return by_key;
}

LockOwners find_lock_owners(SafeMemory& memory, FrameReader& frames,
                            const std::vector<BlockedThread>& blocked,
                            const std::function<bool(const BlockedThread&)>& is_still_blocked) {
  if (blocked.empty()) return {};
  const HeldLocks by_key = find_held_locks(frames);
  LockOwners owners;
  for (const BlockedThread& thread : blocked) {
    const auto semaphore = reinterpret_cast<uintptr_t>(thread.semaphore);
    // From Python 3.13 on a waiter may bring a semaphore of its own, behind the lock's address.
    uintptr_t parked_on = 0;
    memory.read(semaphore - sizeof parked_on, parked_on);
    for (const uintptr_t key : {semaphore, parked_on}) {
      const auto found = by_key.find(key);
      constexpr uintptr_t kLowestAddress = 4096;
      if (key >= kLowestAddress && found != by_key.end() && is_still_blocked(thread)) {
        owners[thread.tid] = found->second;
      }
    }
  }
  return owners;
}

std::vector<uint32_t> find_cycle(const LockOwners& owners) {
  LockOwners unvisited = owners;
  while (!unvisited.empty()) {
    std::vector<uint32_t> path;
    uint32_t tid = unvisited.begin()->first;
    while (const auto edge = unvisited.extract(tid)) {
      path.push_back(tid);
      tid = edge.mapped();
    }
    path.erase(path.begin(), std::find(path.begin(), path.end(), tid));
    if (!path.empty()) return path;
  }
  return {};
}

}  // namespace gilmon
