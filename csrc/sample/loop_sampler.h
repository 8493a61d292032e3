// Samples an event loop's thread while one of its turns goes on for long, and notes the turns that
// were freezes. Runs on the sampler thread.
#pragma once

#include "hooks/loop_hooks.h"
#include "sample/culprit_sampler.h"

namespace gilmon {

class LoopSampler {
 public:
  LoopSampler(RecordQueue& records, StackReader& reader, StackTable& table, PageFaults& faults,
              CpuTimer& timer)
      : records_(records), reader_(reader), table_(table), faults_(faults), timer_(timer) {}

  // Returns the longest that the sampler may sleep.
  int64_t turn();
  void offer(const CpuSnapshot* snapshot);
  // For when the timer has nothing better to do. False if there is no use for it.
  bool request_snapshot();
  // Notes which threads run loops, and the freezes that go on.
  void catch_up();
  // After the table of stacks has started afresh.
  void renew();

 private:
  struct Watch {
    CulpritSampler sampler;
    // The last turn that was seen to be inside the loop, and when that was last seen.
    uint64_t turn = 0;
    uint64_t seen_at = 0;
    int64_t seen_for_ns = 0;
    int64_t late_ns = 0;
    int64_t queued_ns = 0;  // The thread's total on the run queue, as last read.
    int64_t next_sample_ns = 0;
    // The code of the thread's outermost frame, once seen. Zero if the loop runs in a greenlet.
    std::optional<uintptr_t> root = std::nullopt;
    uint64_t turns = 0, noted_turns = 0;
    uintptr_t sampled_state = 0;  // Its thread state, while a long turn goes on.
  };
  Watch& watch_of(uint32_t tid);
  int64_t follow(LoopThread& loop, Watch& watch);
  std::optional<bool> is_inside(const LoopThread& loop, Watch& watch);
  void sample(LoopThread& loop, Watch& watch, uint64_t turn);
  void end_turns();
  void end(const LongTurn& turn);
  void note_freeze(uint32_t tid, const Watch& watch, uint64_t until);
  void note_loop(const LoopThread& loop, Watch& watch);
  int64_t queued_ns(uint32_t tid);

  RecordQueue& records_;
  StackReader& reader_;
  StackTable& table_;
  PageFaults& faults_;
  CpuTimer& timer_;
  std::map<uint32_t, Watch> watches_;
  int64_t next_round_ns_ = 0;
};

}  // namespace gilmon
