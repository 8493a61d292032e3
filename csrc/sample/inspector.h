// The slow look-ups that must hold up neither the writer nor the sampler: symbol tables and
// scheduler statistics. Runs on one thread.
#pragma once

#include "os/cpu_quota.h"
#include "os/procfs.h"
#include "sample/native_threads.h"
#include "sample/thread_registry.h"
#include "unwind/symbols.h"

namespace gilmon {

class Inspector {
 public:
  Inspector(RecordQueue& records, ThreadRegistry& threads, const Target& target = {})
      : records_(records), threads_(threads), target_(target) {}

  // From any thread: defines `id` as this function's name, shortly.
  void name_later(uint32_t id, NativeFrame frame);

  // Remembers them, since each lookup reads whole symbol tables.
  std::vector<Symbol> names_of(const std::vector<NativeFrame>& frames);

  int64_t turn();
  void catch_up();
  void forget_ended_threads();

 private:
  void name_functions();
  void note_threads();
  void note_quota();

  RecordQueue& records_;
  ThreadRegistry& threads_;
  const Target target_;
  std::mutex mutex_;
  std::vector<uint32_t> unnamed_ids_;
  std::vector<NativeFrame> unnamed_frames_;
  std::map<std::pair<std::shared_ptr<const Module>, uintptr_t>, Symbol> names_;
  NativeThreads native_threads_{records_, threads_};
  std::map<uint32_t, SchedulerTimes> noted_;
  uint64_t descriptor_slots_ = 0;
  bool has_noted_device_ = false;
  uint32_t epoch_ = 0;
  int64_t due_ns_ = 0, quota_due_ns_ = 0;
};

}  // namespace gilmon
