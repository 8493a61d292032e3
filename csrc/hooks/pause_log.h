// The pauses of a free-threaded interpreter: who is in one now, and those that have ended, on their
// way to the writer.
//
// One pause takes many calls. A thread yields dozens of times before it parks, and waits for
// laggards a millisecond at a time. So calls that follow closely are joined, and since no hook says
// that a spin has ended, the writer closes those that have gone quiet.
#pragma once

#include <mutex>

#include "hooks/post_table.h"
#include "hooks/shared_ring.h"

namespace gilmon {

// Part of the spool format; gilmon/spool/layout.py has the same numbers.
enum PauseKind : uint32_t { kNoPause = 0, kStopped = 1, kAwaitsLaggards = 2, kAwaitsLock = 3 };

struct Pause {
  uint64_t ticks;  // When it ended, or was seen.
  uint64_t began;
  uint64_t spent_ticks;  // In the calls that it joins.
  uint64_t spun_ticks;   // The part of that in sched_yield.
  uint64_t lag_ticks;    // From the wake to the end.
  uint32_t tid;
  uint32_t culprit;  // The waker, or for a sighting whoever was in the way. Zero if unknown.
  uint32_t kind;
  uint32_t is_sighting;  // The sampler saw it under way.
  uint32_t stack;        // Of the thread that waits, in a sighting.
  uint32_t yields;
};

// What one call waits for.
struct Awaited {
  PauseKind kind = kNoPause;
  // The lock's, or for a spin a place on the thread's stack, above which the lock's is kept.
  uintptr_t address = 0;
  bool is_spin = false;
  bool is_semaphore = false;  // The lock is a semaphore itself, as Python's older kind is.
};

struct PausedThread {
  size_t slot;
  uint32_t tid;
  uint64_t since;
  const void* thread_state;
  Awaited awaited;
};

class PauseLog {
 public:
  static constexpr size_t kNoSlot = SIZE_MAX;

  // Only while `recording` is off and nothing drains.
  void reset();
  void release_memory() { ring_.release_memory(); }
  void clear_after_fork();

  // For the thread itself, around each call. `leave` is false if the call was no pause after all.
  size_t enter(uint32_t tid, const void* thread_state, const Awaited& awaited);
  bool leave(size_t slot, const PostTable::Post& post);

  void record(const Pause& pause) {
    if (recording) ring_.push_if(recording, pause);  // An armed process takes no lock.
  }
  void drain(std::vector<Pause>& out);
  uint64_t dropped() const { return ring_.dropped(); }

  // For the sampler. Only a thread that is inside a call counts as paused.
  std::vector<PausedThread> paused();
  bool anyone_waits() const { return in_calls_ != 0; }
  bool goes_on(const PausedThread& thread);
  // Its lock is only a signal. False if it has already left.
  bool dismiss(const PausedThread& thread);

  // Pauses are followed even while this is off, so that a client finds those that never end.
  std::atomic<bool> recording{false};

 private:
  static constexpr size_t kSlots = 1024, kProbes = 32;

  struct Episode {
    Awaited awaited;
    const void* thread_state = nullptr;
    uint64_t began = 0;  // Zero if there is none.
    uint64_t entered = 0;
    uint64_t left = 0;  // Zero inside a call.
    uint64_t spent = 0;
    uint64_t spun = 0;
    uint32_t yields = 0;
    bool has_gone_quiet(uint64_t now) const;
    bool is_joined_by(const Awaited& next, uint64_t now) const;
  };
  struct alignas(64) Slot {
    std::mutex mutex;
    Episode episode;
  };
  // Returns with the mutex of the thread's slot held.
  size_t claim(uint32_t tid);
  // With the slot's mutex held.
  void close(size_t slot, const PostTable::Post& post);
  template <typename Visit>
  void for_each_episode(Visit visit);

  std::array<std::atomic<uint32_t>, kSlots> owners_{};
  std::array<Slot, kSlots> slots_;
  std::atomic<uint32_t> in_calls_{0};
  std::atomic<bool> was_used_{false};
  SharedRing<Pause, 1 << 17> ring_;
};

extern PauseLog g_pauses;

}  // namespace gilmon
