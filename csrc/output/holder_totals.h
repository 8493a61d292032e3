// The wait that each stack has caused, for a monitor's totals. It is worked out as the events come,
// in a table of fixed size, since the recording itself is soon overwritten. Only the writer thread
// touches it.
#pragma once

#include <map>
#include <set>
#include <tuple>

#include "output/record_queue.h"

namespace gilmon {

// The same for all threads whose names differ only in their numbers, as in analysis/roles.py.
std::string role_of(const std::string& name);

struct HoldCost {
  int64_t caused_ns = 0;
  int64_t held_ns = 0;
  int64_t contended_ns = 0;  // The part of that in which a victim waited.
  int64_t max_hold_ns = 0;
  int64_t holds = 0;
  void add(const HoldCost& other);
};

// What a row needs of the thread that holds the GIL.
struct HoldingThread {
  uint32_t tid = 0;
  std::string name;
  // Of its holds that were too brief to have a sample. The next brief one that has, takes it.
  HoldCost unsampled;
};

struct HolderRow {
  std::string name;  // Of its thread, or else of their role.
  std::set<uint32_t> tids;
  Sighting example;  // Without a stack if no sample was taken.
  HoldCost cost;
  // How many of its samples had another after them in the same hold, and at the same instruction.
  int64_t followed = 0, stayed = 0;
  // In the vote on the example's system call, and then on each native frame from the outermost.
  std::vector<int64_t> native_leads;
  int64_t native_votes = 0;
  int64_t instruction_lead = 0;  // In the vote on its instruction.
};

class HolderTotals {
 public:
  // Each is given what the current hold has cost since the last call.
  void sample(HoldingThread& holder, const HoldCost& cost, const Sighting& sighting);
  void end_hold(HoldingThread& holder, const HoldCost& cost);
  void interrupt_hold(HoldingThread& holder, const HoldCost& cost);

  void add_native_stack(const HoldingThread& holder, const Sighting& sighting);
  void give_up_on_samples(HoldingThread& holder);
  // The rows' figures since the last call.
  std::vector<HolderRow> take();

 private:
  using Key = std::tuple<std::string, std::string, uint8_t, uint8_t>;  // Role, stack, kind, signs.
  HolderRow& row_of(const HoldingThread& holder, const Sighting& sighting);
  void charge(HolderRow& row, const HoldCost& cost);
  void make_room();

  std::map<Key, HolderRow> rows_;
  // The current hold: its rows with their shares of it, its last sample, and its contended time.
  std::map<HolderRow*, int64_t> shares_;
  HolderRow* last_row_ = nullptr;
  uint16_t last_instruction_ = 0;
  int64_t contended_ns_ = 0;
};

}  // namespace gilmon
