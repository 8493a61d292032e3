#include "output/live_figures.h"

#include <utility>

namespace gilmon {

int64_t Tally::advance(uint64_t& from, uint64_t to) const {
  if (to <= from) return 0;
  return scale_.duration_ns(static_cast<int64_t>(to - std::exchange(from, to)));
}

void Tally::count_hold(uint64_t until) {
  if (hold_.since == 0) return;
  const int64_t held = advance(hold_.since, until);
  update(hold_.tid, [&](Totals& totals) { totals.held_ns += held; });
}

int64_t Tally::count_wait(uint32_t tid, OpenWait& wait, uint64_t until) {
  const int64_t waited = advance(wait.counted_until, until);
  const int64_t whole = scale_.duration_ns(static_cast<int64_t>(until - wait.since));
  update(tid, [&](Totals& totals) {
    totals.waited_ns += waited;
    totals.max_wait_ns = std::max(totals.max_wait_ns, whole);
  });
  return whole;
}

void Tally::end_wait(uint32_t tid, OpenWait& wait, uint64_t when) {
  if (count_wait(tid, wait, when) < threshold_ns_) return;
  saw_long_wait = true;
  wakeup_.send();
}

void Tally::event(uint32_t tid, EventKind kind, uint64_t when) {
  if (kind == kWait) {
    if (waits_.try_emplace(tid, OpenWait{when, when}).second) {
      update(tid, [](Totals& totals) { ++totals.waits; });
    }
  } else if (kind == kAcquire) {
    if (const auto wait = waits_.find(tid); wait != waits_.end()) {
      end_wait(tid, wait->second, when);
      waits_.erase(wait);
    }
    update(tid, [](Totals& totals) { ++totals.acquisitions; });
    hold_ = {tid, when};
  } else {
    count_hold(when);
    hold_ = {};
  }
}

void Tally::pause(uint32_t tid, uint64_t spent_ticks) {
  update(tid, [](Totals& totals) { ++totals.waits; });
  OpenWait wait{0, 0};
  end_wait(tid, wait, spent_ticks);
}

void Tally::gap() {
  hold_ = {};
  waits_.clear();
}

std::pair<Totals, Totals> Tally::take() {
  const uint64_t now = ticks();
  count_hold(now);
  for (auto& [tid, wait] : waits_) count_wait(tid, wait, now);
  return {std::exchange(watched_, {}), std::exchange(all_, {})};
}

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
  if (monotonic_ns() - taken_ns_ >= (only_echoes_ ? echo_delay_ns_ : kFirstDelay)) wakeup_.send();
}

std::vector<FeedEvent> Feed::take() {
  echo_delay_ns_ = only_echoes_ ? echo_delay_ns_ * 4 : kFirstDelay;
  only_echoes_ = true;
  taken_ns_ = monotonic_ns();
  return std::exchange(events_, {});
}

}  // namespace gilmon
