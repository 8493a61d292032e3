// Turns looks at the GIL into the events that a hook would have seen, as far as they can be told.
#pragma once

#include "output/encoder.h"

namespace gilmon {

class Timeline {
 public:
  uint32_t holder() const { return holder_; }
  const std::vector<uint32_t>& waiters() const { return waiters_; }

  // Ends the hold that is under way. With zero, none follows it.
  void begin_hold(uint32_t tid, uint64_t when);
  // It may have begun before the latest events: a waiter is sometimes found late.
  void begin_wait(uint32_t tid, uint64_t when, uint32_t stack);
  // The thread has had the GIL, however briefly. No hold may be under way.
  void end_wait(uint32_t tid, uint64_t when);
  void end_all(uint64_t when);

  // Passes on what happened before this time, which no later wait may go back beyond.
  void write_until(uint64_t limit, Encoder& encoder, RecordQueue& records);

 private:
  struct Event {
    uint64_t ticks;
    uint32_t tid;
    EventKind kind;
    uint32_t stack;
  };
  std::vector<Event> pending_;
  uint64_t written_until_ = 0;
  uint32_t holder_ = 0;
  std::vector<uint32_t> waiters_;
};

}  // namespace gilmon
