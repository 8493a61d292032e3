#include "sample/stack_table.h"

#include <cstring>

#include "os/procfs.h"

namespace gilmon {
namespace {

template <typename Table, typename Define>
uint32_t intern(RecordQueue& records, Table& table, const typename Table::key_type& key,
                Define define) {
  const auto [entry, is_new] = table.try_emplace(key);
  if (is_new) {
    entry->second = records.new_id();
    define(entry->second);
  }
  return entry->second;
}

}  // namespace

bool StackTable::renew() {
  constexpr size_t kMaxStacks = 8192;
  if (epoch_ == records_.epoch &&
      places_.size() + python_stacks_.size() + native_stacks_.size() < kMaxStacks) {
    return false;
  }
  epoch_ = records_.epoch;
  python_functions_.clear();
  native_functions_.clear();
  places_.clear();
  python_stacks_.clear();
  native_stacks_.clear();
  with_columns_.clear();
  return true;
}

std::optional<StackTable::Place> StackTable::place_of(const std::vector<RawFrame>& frames,
                                                      FrameReader& reader) {
  Place& place = places_[frames];
  if (monotonic_ns() > place.trusted_until_ns) {
    const std::optional<PythonStack> stack = reader.resolve(frames);
    if (!stack) return std::nullopt;
    place = {id_of(*stack), static_cast<uint16_t>(stack->instruction), stack->trusted_until_ns,
             stack->columns};
  }
  return place;
}

std::shared_ptr<const std::string> StackTable::text_of(uint32_t id,
                                                       const std::vector<RawFrame>& frames,
                                                       FrameReader& reader) {
  if (const auto found = texts_.find(id); found != texts_.end()) return found->second;
  const std::optional<PythonStack> stack = reader.resolve(frames);
  if (!stack) return nullptr;
  std::string text;
  for (const PythonFrame& frame : stack->frames) {
    for (const std::string& part : {frame.file, std::to_string(frame.line), frame.function}) {
      text.append(part.c_str(), strlen(part.c_str()) + 1);
    }
  }
  constexpr size_t kMaxTexts = 512;
  if (texts_.size() >= kMaxTexts) texts_.clear();
  return texts_[id] = std::make_shared<const std::string>(std::move(text));
}

void StackTable::note_columns(const Place& place) {
  if (!place.columns || !with_columns_.emplace(place.stack, place.instruction).second) return;
  records_.add(Note("columns")
                   .number("stack", place.stack)
                   .number("instruction", place.instruction)
                   .number("start", place.columns->start)
                   .number("more_lines", place.columns->more_lines)
                   .number("end", place.columns->end));
}

uint32_t StackTable::id_of(const PythonStack& stack) {
  std::vector<uint32_t> frames;
  for (const PythonFrame& frame : stack.frames) {
    const std::string key = frame.file + '\0' + frame.function;
    frames.push_back(intern(records_, python_functions_, key, [&](uint32_t id) {
      records_.add(
          Note("code").number("id", id).text("file", frame.file).text("function", frame.function));
    }));
    frames.push_back(frame.line);
  }
  return intern(records_, python_stacks_, frames, [&](uint32_t id) {
    records_.add(Note("stack").number("id", id).numbers("frames", frames));
  });
}

uint32_t StackTable::id_of(const std::vector<NativeFrame>& frames, long syscall) {
  std::vector<uint32_t> symbols;
  symbols.reserve(frames.size());
  for (const NativeFrame& frame : frames) {
    symbols.push_back(intern(records_, native_functions_, {frame.module, frame.function},
                             [&](uint32_t id) { inspector_.name_later(id, frame); }));
  }
  return intern(records_, native_stacks_, {symbols, syscall}, [&](uint32_t id) {
    records_.add(Note("native")
                     .number("id", id)
                     .numbers("symbols", symbols)
                     .text("syscall", syscall_name(syscall)));
  });
}

}  // namespace gilmon
