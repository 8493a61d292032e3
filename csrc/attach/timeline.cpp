#include "attach/timeline.h"

namespace gilmon {

void Timeline::begin_hold(uint32_t tid, uint64_t when) {
  if (holder_ != 0) pending_.push_back({when, holder_, kRelease, 0});
  if (tid != 0) pending_.push_back({when, tid, kAcquire, 0});
  holder_ = tid;
  waiters_.erase(std::remove(waiters_.begin(), waiters_.end(), tid), waiters_.end());
}

void Timeline::begin_wait(uint32_t tid, uint64_t when, uint32_t stack) {
  pending_.push_back({when, tid, kWait, stack});
  waiters_.push_back(tid);
}

void Timeline::end_wait(uint32_t tid, uint64_t when) {
  begin_hold(tid, when);
  begin_hold(0, when);
}

void Timeline::end_all(uint64_t when) {
  begin_hold(0, when);
  while (!waiters_.empty()) end_wait(waiters_.back(), when);
}

void Timeline::write_until(uint64_t limit, Encoder& encoder, RecordQueue& records) {
  // A reader finds the wait to which a waiter's sample belongs by its time alone.
  constexpr uint64_t kApartTicks = 256;
  std::stable_sort(pending_.begin(), pending_.end(),
                   [](const Event& a, const Event& b) { return a.ticks < b.ticks; });
  auto event = pending_.begin();
  for (; event != pending_.end() && event->ticks < limit; ++event) {
    written_until_ = std::max(event->ticks, written_until_ + kApartTicks);
    encoder.thread(event->tid);
    encoder.event(event->kind, written_until_);
    if (event->stack != 0) records.add({written_until_, event->tid, event->stack, 0, 0, kWaiter});
  }
  pending_.erase(pending_.begin(), event);
}

}  // namespace gilmon
