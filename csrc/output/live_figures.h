// What is worked out from the events while they are recorded: a monitor's figures and a
// listener's feed. Only the writer thread touches these.
#pragma once

#include <unordered_map>

#include "hooks/event_log.h"

namespace gilmon {

struct Totals {
  int64_t held_ns = 0;
  int64_t waited_ns = 0;
  int64_t max_wait_ns = 0;
  int64_t acquisitions = 0;
  int64_t waits = 0;
};

class Tally {
 public:
  Tally(const TickScale& scale, uint32_t watched_tid, int64_t threshold_ns, Wakeup& long_wait)
      : scale_(scale), watched_tid_(watched_tid), threshold_ns_(threshold_ns), wakeup_(long_wait) {}

  void event(uint32_t tid, EventKind kind, uint64_t when);
  void pause(uint32_t tid, uint64_t spent_ticks);
  void gap();

  // The watched thread's and all threads' totals since the last call, open intervals included.
  std::pair<Totals, Totals> take();

  bool saw_long_wait = false;

 private:
  struct OpenWait {
    uint64_t since;
    uint64_t counted_until;
  };
  template <typename Change>
  void update(uint32_t tid, Change change) {
    change(all_);
    if (tid == watched_tid_) change(watched_);
  }
  int64_t advance(uint64_t& from, uint64_t to) const;
  void count_hold(uint64_t until);
  int64_t count_wait(uint32_t tid, OpenWait& wait, uint64_t until);
  void end_wait(uint32_t tid, OpenWait& wait, uint64_t when);

  const TickScale& scale_;
  uint32_t watched_tid_;
  int64_t threshold_ns_;
  Wakeup& wakeup_;
  Hold hold_{};
  std::unordered_map<uint32_t, OpenWait> waits_;
  Totals watched_;
  Totals all_;
};

struct FeedEvent {
  int64_t unix_ns;
  uint32_t tid;
  uint32_t kind;
};

class Feed {
 public:
  Feed(const TickScale& scale, uint32_t listener_tid, Wakeup& ready)
      : scale_(scale), listener_tid_(listener_tid), wakeup_(ready) {}

  void event(uint32_t tid, EventKind kind, uint64_t when);
  void end_of_turn();
  std::vector<FeedEvent> take();
  uint64_t dropped() const { return dropped_; }

 private:
  static constexpr int64_t kFirstDelay = 20 * kMillisecond;

  const TickScale& scale_;
  uint32_t listener_tid_;
  Wakeup& wakeup_;
  std::vector<FeedEvent> events_;
  uint64_t dropped_ = 0;
  int64_t last_unix_ns_ = 0;
  // The listener needs the GIL, which makes other threads release, wait and acquire. Such echoes
  // are delivered too, but after ever longer delays, or they would wake it for ever.
  enum class Listener { kIdle, kActive, kHandingBack } listener_ = Listener::kIdle;
  bool only_echoes_ = true;
  int64_t echo_delay_ns_ = kFirstDelay;
  int64_t taken_ns_ = 0;
};

}  // namespace gilmon
