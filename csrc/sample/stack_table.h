// Gives each distinct stack a number and defines it in the spool, once.
#pragma once

#include <map>
#include <set>

#include "cpython/python_frames.h"
#include "sample/inspector.h"

namespace gilmon {

class StackTable {
 public:
  StackTable(RecordQueue& records, Inspector& inspector)
      : records_(records), inspector_(inspector) {}

  // Starts afresh if a new spool has begun or the tables have grown large. True if it did.
  bool renew();
  uint32_t id_of(const PythonStack& stack);

  struct Place {
    uint32_t stack = 0;
    uint16_t instruction = 0;
    int64_t trusted_until_ns = 0;
    std::optional<Columns> columns;
  };
  // Nothing if the frames turn out to be torn. Most samples are of a place seen before.
  std::optional<Place> place_of(const std::vector<RawFrame>& frames, FrameReader& reader);
  uint32_t id_of(const std::vector<NativeFrame>& frames, long syscall);
  // The stack with this id, as a `Sighting` has it. Null if the frames have become unreadable.
  std::shared_ptr<const std::string> text_of(uint32_t id, const std::vector<RawFrame>& frames,
                                             FrameReader& reader);
  // They tell which call on its line a holder stays in.
  void note_columns(const Place& place);

 private:
  RecordQueue& records_;
  Inspector& inspector_;
  uint32_t epoch_ = 0;
  std::unordered_map<std::string, uint32_t> python_functions_;
  std::map<std::pair<std::shared_ptr<const Module>, uintptr_t>, uint32_t> native_functions_;
  std::map<std::vector<RawFrame>, Place> places_;
  std::map<std::vector<uint32_t>, uint32_t> python_stacks_;
  std::map<std::pair<std::vector<uint32_t>, long>, uint32_t> native_stacks_;
  std::set<std::pair<uint32_t, uint16_t>> with_columns_;
  std::unordered_map<uint32_t, std::shared_ptr<const std::string>> texts_;
};

}  // namespace gilmon
