// The GIL's events on their way from the hooks to the writer, and who holds or awaits it now.
//
// Every record_* call runs under the GIL's own mutex. That gives the events one total order and
// lets a fixed pool of rings serve any number of threads: a newcomer takes over an
// idle ring, so thread churn needs neither allocation nor an exit handler.
#pragma once

#include <pthread.h>

#include <array>
#include <vector>

#include "hooks/ring.h"
#include "os/wakeup.h"

namespace gilmon {

enum EventKind : uint32_t { kWait = 0, kAcquire = 1, kRelease = 2, kThreadSwitch = 3 };
// A switch to this thread id says that events were lost here.
constexpr uint32_t kGap = 0;

struct Waiter {
  uint32_t tid;
  uint64_t since;
  const void* thread_state;
};

struct Hold {
  uint32_t tid;
  uint64_t since;  // Unique to the hold; zero while the GIL is free.
};

class EventLog {
 public:
  // Only while no hook records and nothing drains.
  void reset();
  void release_memory() {
    for (ThreadRing& ring : rings_) ring.words.clear();
  }

  void record_acquire(uint32_t tid) {
    if (waiter_count_.load(std::memory_order_relaxed) != 0) forget_waiter(tid);
    if (holder_ring_->owner != tid) {
      holder_ring_ = &ring_for(tid);
      holder_tid_.store(tid, std::memory_order_relaxed);
    }
    hold_since_.store(append(*holder_ring_, kAcquire), std::memory_order_release);
  }

  void record_release() {
    if (hold_since_.load(std::memory_order_relaxed) == 0) {
      // Held since before we began. Or an import has turned the GIL off again, and a thread that
      // waited for it passes the signal on without taking it.
      if (!is_waiting(current_tid())) return;
      record_acquire(current_tid());
    }
    hold_since_.store(0, std::memory_order_relaxed);
    append(*holder_ring_, kRelease);
  }

  // True if the caller is to send `wait_wakeup`.
  bool record_wait(uint32_t tid, const void* thread_state);

  void forget_who_holds_and_waits() {
    hold_since_ = 0;
    waiter_count_ = 0;
  }

  // For any thread. A hold read twice with the same `since` was unbroken in between.
  Hold hold() const {
    const uint64_t since = hold_since_.load(std::memory_order_acquire);
    return {holder_tid_.load(std::memory_order_relaxed), since};
  }
  bool anyone_waits() const { return waiter_count_.load() != 0; }
  bool has_one_waiter() const { return waiter_count_.load() == 1; }
  std::vector<Waiter> waiters() const;
  bool still_waits(const Waiter& waiter) const;
  uint64_t last_ticks() const { return last_ticks_.load(std::memory_order_acquire); }
  uint64_t dropped() const { return dropped_.load(std::memory_order_relaxed); }

  // For the one consumer: calls sink.event(kind, ticks) and sink.thread(tid or kGap), in order.
  template <typename Sink>
  void drain(Sink& sink);

  Wakeup backlog_wakeup;  // A ring is filling up.
  Wakeup wait_wakeup;     // A wait began while `wake_on_wait` was set.
  std::atomic<bool> wake_on_wait{false};

 private:
  static constexpr size_t kRings = 32;
  static constexpr uint32_t kMaxWaiters = 1024;

  struct ThreadRing {
    uint32_t owner = 0;
    uint32_t announced_owner = 0;
    uint64_t unchecked_until = 0;  // The ring is known to have room up to here.
    uint64_t last_used = 0;
    Ring<uint64_t, 1 << 19> words;  // (ticks or thread id) << 2 | kind
  };
  struct WaiterSlot {
    std::atomic<uint32_t> tid{0};
    std::atomic<uint64_t> since{0};
    std::atomic<const void*> thread_state{nullptr};
    Waiter load() const { return {tid.load(), since.load(), thread_state.load()}; }
    void store(const Waiter& waiter);
  };
  struct Cursor {
    ThreadRing* ring;
    uint32_t* tid;
    uint64_t position;
    uint64_t end;
    bool gap;
    uint64_t next_ticks();
  };

  uint64_t append(ThreadRing& ring, EventKind kind) {
    // Strictly increasing, so that time alone orders the events of different rings.
    const uint64_t now = std::max(ticks(), last_ticks_.load(std::memory_order_relaxed) + 1);
    if (ring.words.head() < ring.unchecked_until || make_room(ring)) {
      ring.words.push(now << 2 | kind);
    }
    last_ticks_.store(now, std::memory_order_release);
    return now;
  }
  bool make_room(ThreadRing& ring);
  ThreadRing& ring_for(uint32_t tid);
  bool is_waiting(uint32_t tid) const;
  void forget_waiter(uint32_t tid);

  ThreadRing* holder_ring_ = nullptr;
  std::atomic<uint64_t> last_ticks_{0};
  std::atomic<uint64_t> hold_since_{0};
  std::atomic<uint32_t> holder_tid_{0};
  std::atomic<uint32_t> waiter_count_{0};
  std::atomic<uint64_t> dropped_{0};
  ThreadRing* overflowed_ = nullptr;
  std::array<ThreadRing, kRings> rings_;
  std::array<WaiterSlot, kMaxWaiters> waiters_;
  std::array<uint32_t, kRings> drained_owner_{};
};

extern EventLog g_events;

template <typename Sink>
void EventLog::drain(Sink& sink) {
  // Later events wait for the next pass, or one ring could run ahead of another.
  const uint64_t cutoff = last_ticks_.load(std::memory_order_acquire);
  std::vector<Cursor> cursors;
  for (size_t i = 0; i < kRings; ++i) {
    const Cursor cursor{&rings_[i], &drained_owner_[i], rings_[i].words.tail(),
                        rings_[i].words.head(), false};
    if (cursor.position != cursor.end) cursors.push_back(cursor);
  }
  for (;;) {
    Cursor* earliest = nullptr;
    uint64_t first = cutoff + 1, second = cutoff + 1;
    for (Cursor& cursor : cursors) {
      const uint64_t when = cursor.next_ticks();
      second = std::min(second, std::max(first, when));
      if (when < first) {
        first = when;
        earliest = &cursor;
      }
    }
    if (earliest == nullptr) break;
    if (earliest->gap) sink.thread(kGap);
    earliest->gap = false;
    sink.thread(*earliest->tid);
    uint64_t position = earliest->position;
    for (; position != earliest->end; ++position) {
      const uint64_t word = earliest->ring->words.at(position);
      if ((word & 3) == kThreadSwitch || word >> 2 >= second) break;
      sink.event(static_cast<EventKind>(word & 3), word >> 2);
    }
    earliest->position = position;
  }
  for (const Cursor& cursor : cursors) {
    // A gap marker whose event is not due yet must be seen again.
    cursor.ring->words.consume_until(cursor.position - (cursor.gap ? 1 : 0));
  }
}

}  // namespace gilmon
