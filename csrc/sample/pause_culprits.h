// Works out who is in each paused thread's way at this moment. Runs on the sampler thread.
#pragma once

#include "cpython/free_threading.h"
#include "sample/lock_owners.h"
#include "sample/stack_reader.h"

namespace gilmon {

class PauseCulprits {
 public:
  struct Verdict {
    // A wait for a lock counts as stopped while the lock's owner is.
    PauseKind kind = kNoPause;
    uint32_t culprit = 0;
    // Python's locks were searched just now, and nobody was found to hold this one.
    bool is_ownerless = false;
  };

  explicit PauseCulprits(StackReader& reader) : reader_(reader) {}

  void look(const std::vector<PausedThread>& paused);
  // The rest tell what the last look found.
  Verdict verdict(const PausedThread& thread) const;
  const std::map<uint32_t, ThreadStatus>& threads() const { return threads_; }
  const std::vector<uint32_t>& laggards() const { return laggards_; }
  uint32_t requester() const { return requester_; }

 private:
  void find_requester_and_laggards();
  void find_owners();
  uint32_t owner_among(const HeldLocks& held, const PausedThread& thread);

  StackReader& reader_;
  std::map<uint32_t, PausedThread> paused_;
  std::map<uint32_t, ThreadStatus> threads_;
  uint32_t requester_ = 0;
  std::vector<uint32_t> laggards_;
  LockOwners owners_;
  HeldLocks python_locks_;
  uint64_t searched_at_ = 0;
  int64_t next_search_ns_ = 0;
  bool has_just_searched_ = false;
};

}  // namespace gilmon
