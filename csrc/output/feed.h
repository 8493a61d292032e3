// The events on their way to a listener. Only the writer thread touches them.
#pragma once

#include <memory>

#include "hooks/event_log.h"

namespace gilmon {

struct FeedEvent {
  int64_t unix_ns;
  uint32_t tid;
  uint32_t kind;
};

class Feed {
 public:
  Feed(const TickScale& scale, uint32_t listener_tid, std::shared_ptr<Wakeup> ready)
      : scale_(scale), listener_tid_(listener_tid), wakeup_(std::move(ready)) {}

  void event(uint32_t tid, EventKind kind, uint64_t when);
  void end_of_turn();
  std::vector<FeedEvent> take();
  uint32_t listener_tid() const { return listener_tid_; }
  uint64_t dropped() const { return dropped_; }

 private:
  static constexpr int64_t kFirstDelay = 20 * kMillisecond;

  const TickScale& scale_;
  uint32_t listener_tid_;
  std::shared_ptr<Wakeup> wakeup_;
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
