// Which threads are blocked on a lock or a device now, and the blocks that have ended, on their
// way to the writer.
//
// A blocked thread does not name its own stack, which would take allocation. It leaves a
// fingerprint of its frames, and asks the sampler to name those that have not been named before.
#pragma once

#include "hooks/shared_ring.h"

namespace gilmon {

// Part of the spool format; gilmon/spool/layout.py has the same numbers.
struct Block {
  uint64_t ticks;  // When it ended.
  uint64_t began;
  uint32_t tid;
  uint32_t waker;  // A thread id, zero if the wait was given up, or one of the codes below.
  uint32_t stack;
  uint32_t lag_ticks;  // From the wake to the end.
};
constexpr uint32_t kStillBlocked = UINT32_MAX;
constexpr uint32_t kSeenAsleep = UINT32_MAX - 1;
constexpr uint32_t kOnDevice = UINT32_MAX - 2;
constexpr uint32_t kStillOnDevice = UINT32_MAX - 3;
// These four are no blocks, but what is known of a device's queue. docs/formats.md explains them.
constexpr uint32_t kDeviceBusy = UINT32_MAX - 4;
constexpr uint32_t kDeviceDrained = UINT32_MAX - 5;
constexpr uint32_t kDeviceDry = UINT32_MAX - 6;
constexpr uint32_t kLaunchCount = UINT32_MAX - 7;
// This is no block either, but a look at the trainer in a slow step.
constexpr uint32_t kSeenRunning = UINT32_MAX - 8;

struct BlockedThread {
  size_t slot;
  uint32_t tid;
  uint64_t since;
  const void* semaphore;  // Null if it waits for a device.
  const void* thread_state;
  uint32_t fingerprint;  // Zero if its frames cannot be read.
  uint32_t stack;
};

class BlockLog {
 public:
  static constexpr size_t kNoSlot = SIZE_MAX;

  // Only while `recording` is off and nothing drains.
  void reset();
  void release_memory() { ring_.release_memory(); }
  void clear_after_fork();

  // For the blocked thread itself. `leave` returns its stack's id, or zero.
  size_t enter(const BlockedThread& thread);
  uint32_t leave(size_t slot, uint32_t fingerprint);

  void record(const Block& block) { ring_.push_if(recording, block); }
  void drain(std::vector<Block>& out) { ring_.drain(out); }
  uint64_t dropped() const { return ring_.dropped(); }

  // For the sampler.
  std::vector<BlockedThread> blocked() const;
  bool is_blocked(uint32_t tid) const;
  bool still_blocked(const BlockedThread& thread) const {
    return slots_[thread.slot].since == thread.since;
  }
  // Zero unless the fingerprint has been named since `doubt_stacks`.
  uint32_t fresh_stack(uint32_t fingerprint) const;
  void name_stack(const BlockedThread& thread, uint32_t stack);
  // New code can take the addresses, and so the fingerprint, of code that was freed.
  void doubt_stacks();
  void forget_stacks();

  // Some of the threads that have ended a block since the sampler last took them out.
  std::array<std::atomic<uint32_t>, 13> wakers{};
  std::atomic<bool> recording{false};
  std::atomic<bool> wants_stacks{false};
  std::atomic<bool> wake_for_stacks{false};

 private:
  static constexpr size_t kSlots = 4096, kProbes = 256, kPlaces = 4096;
  using Place = std::atomic<uint64_t>;  // fingerprint << 32 | stack

  struct Slot {
    std::atomic<uint64_t> since{0};  // Set last and cleared first.
    std::atomic<const void*> semaphore{nullptr};
    std::atomic<const void*> thread_state{nullptr};
    Place place{0};
  };
  static size_t probe(uint32_t tid, size_t step) { return (size_t{tid} * 7 + step) % kSlots; }
  uint32_t last_known_stack(uint32_t fingerprint) const;

  std::array<std::atomic<uint32_t>, kSlots> owners_{};
  std::array<Slot, kSlots> slots_{};
  std::array<Place, kPlaces> places_{};
  std::array<std::atomic<bool>, kPlaces> is_fresh_{};
  SharedRing<Block, 1 << 18> ring_;
};

extern BlockLog g_blocks;

}  // namespace gilmon
