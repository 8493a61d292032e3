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
  // fast one, or a virtual one that answers before the thread can sleep, leaves it in the kernel.
  bool fill_the_time(const Hold& hold, bool is_asleep_outside_calls) {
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
    Thread& thread = threads_.try_emplace(hold.tid, Thread{count}).first->second;
    if (count != thread.count) {
      thread.faulted_ns = now;
      if (thread.hold == hold.since) thread.faulted_holding_ns = now;
    }
    thread.count = count;
    thread.hold = hold.since;
    note_last_tick(hold.tid, thread);
    if (is_asleep_outside_calls) return now - thread.faulted_ns < kSecond;
    return thread.is_in_kernel && now - thread.faulted_holding_ns < kMillisecond;
  }

 private:
  struct Thread {
    uint64_t count;
    uint64_t hold = 0;
    int64_t faulted_ns = 0;
    int64_t faulted_holding_ns = 0;
    int64_t cpu_ns = 0;
    int64_t user_ns = 0;
    bool is_in_kernel = false;
  };

  static void note_last_tick(uint32_t tid, Thread& thread) {
    const int64_t cpu_ns = read_clock(cpu_clock_of(tid, CpuTime::kUserAndSystem));
    if (cpu_ns == thread.cpu_ns) return;
    const int64_t user_ns = read_clock(cpu_clock_of(tid, CpuTime::kUser));
    thread.is_in_kernel = 2 * (user_ns - thread.user_ns) < cpu_ns - thread.cpu_ns;
    thread.cpu_ns = cpu_ns;
    thread.user_ns = user_ns;
  }

  ThreadStateReader& states_;
  std::unordered_map<uint32_t, Thread> threads_;
  long in_process_ = 0;
  int64_t changed_ns_ = 0;
};

}  // namespace gilmon
