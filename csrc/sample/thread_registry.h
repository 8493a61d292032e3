// The living threads that have touched the GIL, with their Python names.
#pragma once

#include <map>

#include "os/clock.h"
#include "output/record_queue.h"

namespace gilmon {

class ThreadRegistry {
 public:
  void know(uint32_t tid) {
    const std::lock_guard lock(mutex_);
    names_.try_emplace(tid);
  }

  // It has just taken, released or asked for the GIL. If that is off, it has run.
  void add(uint32_t tid) {
    const std::lock_guard lock(mutex_);
    names_.try_emplace(tid);
    active_ns_[tid] = monotonic_ns();
  }

  // When that last happened, or zero.
  int64_t active_ns(uint32_t tid) const {
    const std::lock_guard lock(mutex_);
    const auto found = active_ns_.find(tid);
    return found == active_ns_.end() ? 0 : found->second;
  }

  // Returns the note that says so. `is_new` tells a reused thread id from a renamed thread.
  Note set_name(uint32_t tid, const std::string& name, bool is_new) {
    const std::lock_guard lock(mutex_);
    names_[tid] = name;
    return name_note(tid, name, is_new);
  }

  void remove(uint32_t tid) {
    const std::lock_guard lock(mutex_);
    constexpr size_t kRemembered = 4096;
    if (ended_names_.size() >= kRemembered) ended_names_.clear();
    if (auto known = names_.extract(tid); known && !known.mapped().empty()) {
      ended_names_[tid] = std::move(known.mapped());
    }
    active_ns_.erase(tid);
  }

  std::string name(uint32_t tid) const {
    const std::lock_guard lock(mutex_);
    const auto found = names_.find(tid);
    return found == names_.end() || found->second.empty() ? "a native thread" : found->second;
  }

  // Empty if it has none. A brief thread can end before its events are counted.
  std::string python_name(uint32_t tid) const {
    const std::lock_guard lock(mutex_);
    for (const auto* names : {&names_, &ended_names_}) {
      const auto found = names->find(tid);
      if (found != names->end() && !found->second.empty()) return found->second;
    }
    return "";
  }

  std::vector<uint32_t> tids() const {
    const std::lock_guard lock(mutex_);
    std::vector<uint32_t> result;
    result.reserve(names_.size());
    for (const auto& [tid, name] : names_) result.push_back(tid);
    return result;
  }

  std::string name_notes() const {
    const std::lock_guard lock(mutex_);
    std::string result;
    for (const auto& [tid, name] : names_) {
      if (!name.empty()) result += name_note(tid, name, false).line();
    }
    return result;
  }

 private:
  static Note name_note(uint32_t tid, const std::string& name, bool is_new) {
    return Note("thread")
        .number("tid", tid)
        .number("ticks", static_cast<int64_t>(ticks()))
        .text("name", name)
        .number("new", is_new);
  }

  mutable std::mutex mutex_;
  std::map<uint32_t, std::string> names_, ended_names_;
  std::map<uint32_t, int64_t> active_ns_;
};

}  // namespace gilmon
