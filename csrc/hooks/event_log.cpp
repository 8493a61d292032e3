#include "hooks/event_log.h"

namespace gilmon {

EventLog g_events;

void EventLog::reset() {
  for (ThreadRing& ring : rings_) {
    ring.words.reset();
    ring.owner = ring.announced_owner = 0;
    ring.unchecked_until = ring.last_used = 0;
  }
  holder_ring_ = rings_.data();
  overflowed_ = nullptr;
  last_ticks_ = hold_since_ = dropped_ = 0;
  holder_tid_ = waiter_count_ = 0;
  wake_on_wait = false;
}

bool EventLog::is_waiting(uint32_t tid) const {
  const uint32_t count = waiter_count_.load(std::memory_order_relaxed);
  for (uint32_t i = 0; i < count; ++i) {
    if (waiters_[i].tid.load(std::memory_order_relaxed) == tid) return true;
  }
  return false;
}

bool EventLog::record_wait(uint32_t tid, const void* thread_state) {
  // A waiter comes through here again at every switch interval.
  if (is_waiting(tid)) return false;
  const uint32_t count = waiter_count_.load(std::memory_order_relaxed);
  const uint64_t since = append(ring_for(tid), kWait);
  // With the table full, its repeats are recorded too, and the reader merges them.
  if (count == kMaxWaiters) return false;
  waiters_[count].store({tid, since, thread_state});
  waiter_count_.store(count + 1);
  return wake_on_wait.load() && wake_on_wait.exchange(false);
}

void EventLog::forget_waiter(uint32_t tid) {
  const uint32_t count = waiter_count_.load(std::memory_order_relaxed);
  for (uint32_t i = 0; i < count; ++i) {
    if (waiters_[i].tid.load(std::memory_order_relaxed) != tid) continue;
    if (i != count - 1) waiters_[i].store(waiters_[count - 1].load());
    waiter_count_.store(count - 1, std::memory_order_release);
    return;
  }
}

void EventLog::WaiterSlot::store(const Waiter& waiter) {
  // A reader that catches the slot half written fails its still_waits() check.
  since.store(0, std::memory_order_release);
  tid.store(waiter.tid, std::memory_order_release);
  thread_state.store(waiter.thread_state, std::memory_order_release);
  since.store(waiter.since, std::memory_order_release);
}

std::vector<Waiter> EventLog::waiters() const {
  std::vector<Waiter> result(waiter_count_.load());
  for (size_t i = 0; i < result.size(); ++i) result[i] = waiters_[i].load();
  return result;
}

bool EventLog::still_waits(const Waiter& waiter) const {
  for (const Waiter& now : waiters()) {
    if (now.since != 0 && now.since == waiter.since) {
      return now.tid == waiter.tid && now.thread_state == waiter.thread_state;
    }
  }
  return false;
}

EventLog::ThreadRing& EventLog::ring_for(uint32_t tid) {
  // The first ring that has lain idle for some milliseconds is preferred to an untouched one, so
  // that a stream of short threads does not make the whole pool resident.
  constexpr uint64_t kIdleTicks = 1 << 25;
  const uint64_t now = last_ticks_.load(std::memory_order_relaxed) + 1;
  const auto idleness = [&](const ThreadRing& ring) {
    return ring.last_used == 0 ? kIdleTicks : std::min(now - ring.last_used, kIdleTicks);
  };
  ThreadRing* chosen = nullptr;
  for (ThreadRing& ring : rings_) {
    if (ring.owner == tid) {
      chosen = &ring;
      break;
    }
    if (&ring != holder_ring_ && (chosen == nullptr || idleness(ring) > idleness(*chosen))) {
      chosen = &ring;
    }
  }
  if (chosen->owner != tid) {
    chosen->owner = tid;
    chosen->unchecked_until = 0;
  }
  chosen->last_used = now;
  return *chosen;
}

bool EventLog::make_room(ThreadRing& ring) {
  constexpr uint64_t kCapacity = decltype(ring.words)::kCapacity;
  constexpr uint64_t kBatch = 4096;
  if (ring.words.free_space() < kCapacity * 7 / 8) backlog_wakeup.send();
  if (overflowed_ == nullptr && !ring.words.has_room_for(kBatch + 2)) {
    // Every thread stops recording. With one ring silent, the others' waits would be blamed on
    // whoever held the GIL last.
    overflowed_ = &ring;
    for (ThreadRing& other : rings_) other.unchecked_until = 0;
  }
  const bool resuming = overflowed_ != nullptr;
  if (resuming &&
      !(overflowed_->words.has_room_for(kCapacity / 2) && ring.words.has_room_for(kBatch + 2))) {
    dropped_.store(dropped() + 1, std::memory_order_relaxed);
    return false;
  }
  overflowed_ = nullptr;
  if (ring.announced_owner != ring.owner) {
    ring.announced_owner = ring.owner;
    ring.words.push(uint64_t{ring.owner} << 2 | kThreadSwitch);
  }
  if (resuming) ring.words.push(uint64_t{kGap} << 2 | kThreadSwitch);
  ring.unchecked_until = ring.words.head() + kBatch;
  return true;
}

uint64_t EventLog::Cursor::next_ticks() {
  for (; position != end; ++position) {
    const uint64_t word = ring->words.at(position);
    if ((word & 3) != kThreadSwitch) return word >> 2;
    if (word >> 2 == kGap) {
      gap = true;
    } else {
      *tid = static_cast<uint32_t>(word >> 2);
    }
  }
  return UINT64_MAX;
}

}  // namespace gilmon
