// Who last posted each semaphore that some thread waits on. It takes no lock and calls nothing that
// a signal handler may not, since sem_post may be called from one.
#pragma once

#include "hooks/event_log.h"

namespace gilmon {

class PostTable {
 public:
  struct Post {
    uint32_t tid = 0;  // Zero if there was none.
    uint64_t ticks_ago = 0;
  };

  // Shared by the waiters on one address.
  class Entry {
   public:
    Post latest(uint64_t since, uint64_t now) const {
      const uint64_t post = post_.load(std::memory_order_acquire);
      constexpr uint64_t kAhead = 1 << 12;  // As the clock of the poster's core may be.
      const uint64_t ticks_ago =
          std::max((now + kAhead - post) << kTidBits >> kTidBits, kAhead) - kAhead;
      if (ticks_ago > now - since) return {};
      return {static_cast<uint32_t>(post >> kTickBits), ticks_ago};
    }

   private:
    friend PostTable;
    std::atomic<uint64_t> key_{0};   // address << kCountBits | waiters
    std::atomic<uint64_t> post_{0};  // tid << kTickBits | ticks, so that both change at once
  };

  // Up to Python 3.13.0 every release of a lock comes here, and nearly all leave after one load.
  bool may_be_awaited(const void* address) const {
    return waiters_[bucket(address)].load(std::memory_order_relaxed) != 0;
  }

  void note_post(const void* address) {
    for (Entry& entry : entries_[bucket(address)]) {
      if (!is_for(entry.key_.load(), address)) continue;
      entry.post_.store(uint64_t{current_tid()} << kTickBits | ticks() << kTidBits >> kTidBits,
                        std::memory_order_release);
    }
  }

  // Null if the address's bucket is full, which takes tens of thousands of blocked threads.
  Entry* watch(const void* address) {
    for (const bool may_claim : {false, true}) {
      for (Entry& entry : entries_[bucket(address)]) {
        uint64_t key = entry.key_.load();
        while (is_for(key, address) || (may_claim && (key & kCountMask) == 0)) {
          if (entry.key_.compare_exchange_weak(key, tag(address) + (key & kCountMask) + 1)) {
            waiters_[bucket(address)].fetch_add(1);
            return &entry;
          }
        }
      }
    }
    return nullptr;
  }

  void unwatch(const void* address, Entry& entry) {
    waiters_[bucket(address)].fetch_sub(1);
    entry.key_.fetch_sub(1);
  }

  // In the child of a fork, where no thread waits. It copies only the pages that it must.
  void clear() {
    for (size_t index = 0; index < kBuckets; ++index) {
      if (waiters_[index] == 0) continue;
      waiters_[index] = 0;
      for (Entry& entry : entries_[index]) entry.key_ = 0;
    }
  }

 private:
  static constexpr int kTidBits = 22, kTickBits = 64 - kTidBits, kCountBits = 16, kBucketBits = 11;
  static constexpr uint64_t kCountMask = (1 << kCountBits) - 1;
  static constexpr size_t kBuckets = 1 << kBucketBits;

  static size_t bucket(const void* address) {
    return reinterpret_cast<uintptr_t>(address) * 0x9E3779B97F4A7C15 >> (64 - kBucketBits);
  }
  static uint64_t tag(const void* address) {
    return reinterpret_cast<uintptr_t>(address) << kCountBits;
  }
  static bool is_for(uint64_t key, const void* address) {
    return (key & kCountMask) != 0 && (key & ~kCountMask) == tag(address);
  }

  std::array<std::atomic<uint32_t>, kBuckets> waiters_{};
  std::array<std::array<Entry, 8>, kBuckets> entries_{};
};

}  // namespace gilmon
