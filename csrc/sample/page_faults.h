// Tells whether the holder of the GIL is reading pages from a disk. Runs on one thread.
#pragma once

#include <sys/resource.h>

#include <unordered_map>

#include "hooks/event_log.h"
#include "os/procfs.h"

namespace gilmon {

class PageFaults {
 public:
  explicit PageFaults(ThreadStateReader& states) : states_(states) {}

  // For each sample of a hold. A slow disk leaves the thread asleep outside any system call. A
  // fast one does not for long enough to be seen, and shows in the count.
  bool fill_the_time(const Hold& hold, bool is_asleep_outside_calls) {
    constexpr int64_t kLeastTimeOfAFault = 40 * kMicrosecond;
    constexpr size_t kMaxThreads = 1024;
    const int64_t now = monotonic_ns();
    // The whole process's count is much cheaper to read, and in most programs stands still.
    rusage usage{};
    getrusage(RUSAGE_SELF, &usage);
    if (usage.ru_majflt != in_process_) changed_ns_ = now;
    in_process_ = usage.ru_majflt;
    if (now - changed_ns_ > kSecond) return false;

    if (threads_.size() > kMaxThreads) threads_.clear();
    const uint64_t count = states_.major_faults(hold.tid);
    Reading& last = threads_.try_emplace(hold.tid, Reading{0, now, count, 0}).first->second;
    const auto faults = static_cast<int64_t>(count - last.count);
    const bool are_many =
        last.hold == hold.since && 2 * faults * kLeastTimeOfAFault >= now - last.time_ns;
    last = {hold.since, now, count, faults > 0 ? now : last.changed_ns};
    return are_many || (is_asleep_outside_calls && now - last.changed_ns < kSecond);
  }

 private:
  struct Reading {
    uint64_t hold;
    int64_t time_ns;
    uint64_t count;
    int64_t changed_ns;
  };
  ThreadStateReader& states_;
  std::unordered_map<uint32_t, Reading> threads_;
  long in_process_ = 0;
  int64_t changed_ns_ = 0;
};

}  // namespace gilmon
