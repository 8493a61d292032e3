// A ring for any number of producers, which a mutex keeps apart, and for one consumer.
#pragma once

#include <mutex>

#include "hooks/event_log.h"

namespace gilmon {

template <typename Record, uint64_t Capacity>
class SharedRing {
 public:
  // Only while nothing drains.
  void reset() {
    const std::lock_guard lock(producing_);
    ring_.reset();
    dropped_ = 0;
  }
  void release_memory() {
    const std::lock_guard lock(producing_);
    ring_.clear();
  }
  void unlock_after_fork() { new (&producing_) std::mutex; }

  // `recording` is read under the mutex, so no record follows a release of the memory.
  void push_if(const std::atomic<bool>& recording, const Record& record) {
    const std::lock_guard lock(producing_);
    if (!recording) return;
    if (ring_.free_space() < Capacity * 7 / 8) g_events.backlog_wakeup.send();
    if (ring_.has_room_for(1)) {
      ring_.push(record);
    } else {
      dropped_.fetch_add(1, std::memory_order_relaxed);
    }
  }

  void drain(std::vector<Record>& out) { ring_.drain(out); }
  uint64_t dropped() const { return dropped_.load(std::memory_order_relaxed); }

 private:
  std::mutex producing_;
  Ring<Record, Capacity> ring_;
  std::atomic<uint64_t> dropped_{0};
};

}  // namespace gilmon
