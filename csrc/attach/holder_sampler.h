// Sees what the holder of another process's GIL is doing.
#pragma once

#include "hooks/marks.h"
#include "sample/stack_reader.h"
#include "sample/stack_table.h"

namespace gilmon {

class HolderSampler {
 public:
  HolderSampler(RecordQueue& records, StackReader& reader, StackTable& table)
      : records_(records), reader_(reader), table_(table), schedules_(reader.memory.target) {}

  // For every look. `since` is when a change is taken to have happened.
  void follow_collector(uint32_t holder, uint64_t since);
  // At once after the GIL was read, since a brief hold is over before all else is known.
  std::optional<SteadyFrames> catch_frames(const GilState& gil);
  void sample(const GilState& gil, const SteadyFrames& seen, uint32_t holder, uint64_t when,
              bool is_contended);

  std::vector<Mark> marks;

 private:
  bool hold_goes_on(const GilState& gil);
  uint8_t signs_of(uint32_t holder, const SteadyFrames& seen, bool is_blocked);

  RecordQueue& records_;
  StackReader& reader_;
  StackTable& table_;
  FileReader schedules_;
  std::vector<RawFrame> still_frames_;
  uint64_t cpu_ns_ = 0;
  // The collection under way, who runs it if that is known, and how deep its own frame lies.
  std::optional<uint32_t> generation_;
  uint32_t collector_ = 0;
  size_t trigger_depth_ = 0;
};

}  // namespace gilmon
