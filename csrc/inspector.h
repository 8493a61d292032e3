// The slow look-ups that must hold up neither the writer nor the sampler: symbol tables,
// scheduler statistics and the process's growth. Runs on one thread.
#pragma once

#include "symbols.h"
#include "writer.h"

namespace gilmon {

class Inspector {
 public:
  Inspector(Outbox& outbox, ThreadRegistry& threads, const Writer& writer)
      : outbox_(outbox), threads_(threads), writer_(writer) {}

  // From any thread: defines `id` as this function's name, shortly.
  void name_later(uint32_t id, NativeFrame frame);

  int64_t turn();
  void catch_up();

  // Rings once the process has grown steadily by `bytes` or recorded `events` more; null cancels.
  void watch_growth(Doorbell* bell, int64_t bytes, uint64_t events);

 private:
  struct Growth {
    Doorbell* bell = nullptr;
    int64_t bytes_left = 0;
    uint64_t event_limit = 0;
    int64_t resident_bytes = 0;
    int64_t mapped_bytes = 0;
    int64_t excused_bytes = 0;
    int64_t excused_until_ns = 0;
  };
  void name_functions();
  void note_threads();
  void check_growth();

  Outbox& outbox_;
  ThreadRegistry& threads_;
  const Writer& writer_;
  std::mutex mutex_;
  std::vector<uint32_t> unnamed_ids_;
  std::vector<NativeFrame> unnamed_frames_;
  std::map<uint32_t, uint64_t> noted_cpu_ns_;
  uint64_t descriptor_slots_ = 0;
  uint32_t epoch_ = 0;
  int64_t threads_noted_ns_ = 0;
  Growth growth_;
};

}  // namespace gilmon
