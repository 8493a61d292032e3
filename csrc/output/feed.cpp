#include "output/feed.h"

#include <utility>

namespace gilmon {

void Feed::event(uint32_t tid, EventKind kind, uint64_t when) {
  if (tid == listener_tid_) {
    listener_ = kind == kRelease ? Listener::kHandingBack : Listener::kActive;
    return;
  }
  if (listener_ == Listener::kIdle) only_echoes_ = false;
  if (listener_ == Listener::kHandingBack && kind == kAcquire) listener_ = Listener::kIdle;
  constexpr size_t kMaxEvents = 1 << 20;
  if (events_.size() == kMaxEvents) {
    ++dropped_;
    return;
  }
  last_unix_ns_ = std::max(last_unix_ns_, scale_.unix_ns(when));
  events_.push_back({last_unix_ns_, tid, kind});
}

void Feed::end_of_turn() {
  if (events_.empty()) return;
  if (monotonic_ns() - taken_ns_ >= (only_echoes_ ? echo_delay_ns_ : kFirstDelay)) wakeup_->send();
}

std::vector<FeedEvent> Feed::take() {
  echo_delay_ns_ = only_echoes_ ? echo_delay_ns_ * 4 : kFirstDelay;
  only_echoes_ = true;
  taken_ns_ = monotonic_ns();
  return std::exchange(events_, {});
}

}  // namespace gilmon
