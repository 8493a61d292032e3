// The watchdog for a client that attaches to a running process, and knows nothing of its past. It
// relies on no hook, and what it finds goes to the spool alone. Runs on the sampling thread.
#pragma once

#include "sample/diagnosis.h"
#include "sample/stack_table.h"

namespace gilmon {

class Standstill {
 public:
  Standstill(RecordQueue& records, StackReader& reader, StackTable& table,
             const ThreadRegistry& threads)
      : records_(records), reader_(reader), table_(table), threads_(threads) {}

  // `leader` is the thread that is expected to make progress.
  void begin(uint32_t leader);
  void end() { began_ns_ = 0; }

  bool is_due() const { return began_ns_ != 0 && monotonic_ns() >= due_ns_; }
  // `contended_ns` is how long the current hold has kept someone waiting.
  void check(const Contenders& gil, int64_t contended_ns);
  // A client may stay for less time than it takes to call something a hang. A stall then counts as
  // one if it lasted for nearly all of that time.
  void conclude(const Contenders& gil, int64_t contended_ns);

 private:
  enum class Symptom { kNone, kHold, kDeadlock };
  void search_for_deadlock();
  void note_stillness(const Contenders& gil, int64_t limit_ns, bool has_new_spool);
  void judge(const Contenders& gil, int64_t contended_ns, int64_t limit_ns);

  RecordQueue& records_;
  StackReader& reader_;
  StackTable& table_;
  const ThreadRegistry& threads_;
  uint32_t leader_ = 0;
  int64_t began_ns_ = 0, due_ns_ = 0, next_search_ns_ = 0;
  LockOwners owners_;
  std::vector<uint32_t> cycle_;
  int64_t cycle_since_ns_ = 0, cycle_seen_ns_ = 0;
  Symptom reported_ = Symptom::kNone;
  int64_t noted_still_since_ns_ = 0;
  uint32_t epoch_ = 0;
};

}  // namespace gilmon
