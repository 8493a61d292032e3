// The Python threads of another process: their names, and which of them wait for the GIL.
#pragma once

#include <deque>

#include "sample/stack_reader.h"
#include "sample/thread_registry.h"

namespace gilmon {

class Roster {
 public:
  Roster(RecordQueue& records, StackReader& reader, ThreadRegistry& registry)
      : records_(records), reader_(reader), registry_(registry) {}

  // Reads the interpreter's list, and names whoever is new on it.
  void refresh();
  bool is_empty() const { return members_.empty(); }
  // The thread that has this state, or zero.
  uint32_t identify(uintptr_t thread_state);
  uintptr_t state_of(uint32_t tid) const;

  // Up to `count` waiters other than those `known`. Asking the kernel about a thread takes
  // microseconds, so those that lately had the GIL or were seen running are asked first. The rest
  // are asked only if the search is to be `thorough`, and as far as a budget goes.
  std::vector<uint32_t> find_waiters(size_t count, const std::vector<uint32_t>& known,
                                     bool thorough);

 private:
  struct Member {
    uintptr_t state = 0;
    std::string name;
    int64_t name_due_ns = 0;
  };
  bool enrol(const PythonThread& thread);
  void read_name(uint32_t tid, Member& member);
  void note_activity(uint32_t tid);
  bool is_waiting(const std::optional<BlockedState>& state) const;
  void search(size_t count, const std::vector<uint32_t>& known, std::vector<uint32_t>& found);

  RecordQueue& records_;
  StackReader& reader_;
  ThreadRegistry& registry_;
  std::map<uint32_t, Member> members_;
  std::deque<uint32_t> recent_;
  std::vector<uint32_t> unasked_;
  int64_t in_credit_from_ns_ = 0;
  bool has_begun_ = false;
};

}  // namespace gilmon
