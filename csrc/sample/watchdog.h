// Notices a program that stands still and says where. Runs on the sampler thread.
#pragma once

#include "sample/diagnosis.h"
#include "sample/stack_table.h"

namespace gilmon {

class Watchdog {
 public:
  Watchdog(RecordQueue& records, StackReader& reader, StackTable& table,
           const ThreadRegistry& threads)
      : records_(records), reader_(reader), table_(table), threads_(threads) {}

  // Zero turns the diagnosis off.
  void set_hang_after(int64_t nanoseconds) {
    if (!is_on()) on_since_ns_ = monotonic_ns();
    hang_after_ns_ = nanoseconds;
  }
  bool is_on() const { return hang_after_ns_ != 0; }

  // `contended_ns` is how long the current hold, or stop of the world, has kept someone waiting.
  void check(int64_t contended_ns, const std::function<Contenders()>& contenders);

 private:
  void note_whereabouts();
  bool has_new_deadlock();
  LockOwners owners_of_locks(const std::vector<BlockedThread>& blocked);
  void diagnose(const std::string& symptom, const Contenders& contenders);

  RecordQueue& records_;
  StackReader& reader_;
  StackTable& table_;
  const ThreadRegistry& threads_;
  int64_t hang_after_ns_ = 0;
  int64_t on_since_ns_ = 0;
  bool diagnosed_ = false;
  TickScale scale_;
  int64_t next_search_ns_ = 0;
  uint64_t searched_until_ = 0;
  std::vector<uint32_t> diagnosed_cycle_;
  int64_t seen_step_ns_ = 0;
  int64_t next_whereabouts_ns_ = 0;
};

}  // namespace gilmon
