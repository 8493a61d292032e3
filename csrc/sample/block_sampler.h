// Finds out where threads stand while they do not wait for the GIL. Runs on the sampler thread.
#pragma once

#include <map>
#include <random>

#include "hooks/block_log.h"
#include "sample/stack_reader.h"
#include "sample/stack_table.h"

namespace gilmon {

class BlockSampler {
 public:
  BlockSampler(RecordQueue& records, StackReader& reader, StackTable& table)
      : records_(records), reader_(reader), table_(table) {}

  // Returns the longest that the sampler may sleep.
  int64_t turn();
  // After the table of stacks has started afresh.
  void renew();
  // A block is recorded when it ends. This records those that may never, if they began by then.
  void note_open_blocks(uint64_t began_by);

 private:
  void name_stacks();
  void look_at_trainer();
  void look_at_holder();
  void look_at_imports();
  void look_at_collection();
  void look_at_wakers();
  void look_at_awaited();
  uint32_t stack_of(const void* thread_state);

  RecordQueue& records_;
  StackReader& reader_;
  StackTable& table_;
  // The thread states of those that have woken others, by thread id. Zero if not yet looked up.
  std::map<uint32_t, uintptr_t> wakers_;
  std::minstd_rand chance_{static_cast<uint32_t>(ticks())};
  int64_t began_ns_ = monotonic_ns();
  int64_t next_look_ns_ = 0;
  int64_t next_naming_ns_ = 0;
  int64_t next_round_ns_ = 0;
  uint64_t looked_at_ = ticks();
  uint64_t round_began_ = ticks();
  uint64_t noted_until_ = 0;
  uint32_t rounds_ = 0;
};

}  // namespace gilmon
