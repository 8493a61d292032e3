// Samples a thread that is in another's way: its Python stack, its native stack, and whether it
// moves. It remembers the last sample, so each series has one of these. Runs on the sampler thread.
#pragma once

#include <functional>

#include "sample/cpu_timer.h"
#include "sample/page_faults.h"
#include "sample/stack_reader.h"
#include "sample/stack_table.h"

namespace gilmon {

class CulpritSampler {
 public:
  CulpritSampler(RecordQueue& records, StackReader& reader, StackTable& table, PageFaults& faults)
      : records_(records), reader_(reader), table_(table), faults_(faults) {}

  // What is read after `goes_on` has become false is no evidence.
  void sample(const Hold& hold, uintptr_t thread_state, const std::function<bool()>& goes_on,
              uint8_t signs = 0);
  // Once a turn, after any sample. The snapshot may be null or another thread's.
  void offer(const CpuSnapshot* snapshot);
  // After the table of stacks has started afresh.
  void forget() {
    earlier_ = last_ = {};
    stays_.clear();
  }
  // For how many samples holders have stayed at the line that was last seen, before they went on to
  // another in the same hold. It is zero unless that sample was of this hold.
  uint32_t usual_stay(const Hold& hold) const { return hold.since == last_.hold ? last_.stay : 0; }

  // The last native stack that was sampled on the CPU.
  std::vector<NativeFrame> native_frames;
  // Whether a monitor's totals get its samples too.
  bool is_tallied = false;

 private:
  // What was seen of the thread, which a CPU snapshot has to agree with.
  struct Seen {
    std::vector<RawFrame> frames;
    Sample sample{};
    uint64_t hold = 0;
    uint32_t stay = 0;
  };
  struct Stays {
    uint32_t samples = 0, moves = 0;
  };
  uint32_t count_stay(const Hold& hold, uint32_t stack);
  bool has_lost_its_core(uint32_t tid);
  void record(const Sample& sample, const std::vector<RawFrame>& frames,
              const std::vector<NativeFrame>& native, long syscall,
              const std::optional<Columns>& columns);

  RecordQueue& records_;
  StackReader& reader_;
  StackTable& table_;
  PageFaults& faults_;
  std::unordered_map<uint32_t, Stays> stays_;  // By the id of the stack.
  Seen earlier_, last_;                        // The first only until the end of the turn.
  struct {
    uint32_t tid = 0;
    int64_t time_ns = 0, cpu_ns = 0;
  } last_reading_;
};

}  // namespace gilmon
