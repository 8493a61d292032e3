// Counts the threads that use the cores and never the GIL, such as OpenMP's. Runs on one thread.
#pragma once

#include <map>

#include "sample/thread_registry.h"

namespace gilmon {

class NativeThreads {
 public:
  NativeThreads(RecordQueue& records, const ThreadRegistry& known)
      : records_(records), known_(known) {}

  // Only worth calling while the program is short of cores.
  void count();

 private:
  struct Seen {
    uint64_t ready_ns = 0;  // On a core or waiting for one.
    std::string library;    // That started it.
    int tries = 0;
  };
  void identify(const std::vector<uint32_t>& tids);

  RecordQueue& records_;
  const ThreadRegistry& known_;
  std::map<uint32_t, Seen> seen_;
  int64_t counted_ns_ = 0;
  int64_t interval_ns_ = 100 * kMillisecond;
};

}  // namespace gilmon
