// While threads of a free-threaded interpreter are paused, notes who is in the way of each, and
// samples those. Runs on the sampler thread.
#pragma once

#include "sample/culprit_sampler.h"
#include "sample/diagnosis.h"
#include "sample/pause_culprits.h"

namespace gilmon {

class PauseSampler {
 public:
  PauseSampler(RecordQueue& records, StackReader& reader, StackTable& table, PageFaults& faults,
               CpuTimer& timer)
      : records_(records), reader_(reader), table_(table), faults_(faults), timer_(timer) {}

  // For how long the newest pause has been watched. Nothing if no thread is paused.
  std::optional<int64_t> turn();
  void offer(const CpuSnapshot* snapshot);
  void request_snapshot();
  // After the table of stacks has started afresh.
  void renew();
  // A look reads every thread, so with many of them the looks must be rarer.
  int64_t least_interval() const { return 2 * look_ns_; }

  // The stop of the world that is under way, and how long it has lasted.
  Contenders stop() const;
  int64_t stopped_ns() const;

 private:
  struct Watched {
    uint64_t since = 0;
    int64_t first_seen_ns = 0;
    int64_t noted_ns = 0;
    PauseCulprits::Verdict noted;
    uint32_t stack = 0;
    bool is_in_library = false;
    int ownerless_looks = 0;
    bool has_had_owner = false;
  };
  bool is_only_a_signal(const PausedThread& thread, Watched& watched,
                        const PauseCulprits::Verdict& verdict);
  void note(const PausedThread& thread, Watched& watched, const PauseCulprits::Verdict& verdict);
  void read_stack(const PausedThread& thread, Watched& watched);
  void add_suspects(std::map<uint32_t, PausedThread>& wanted, const PausedThread& waiter);
  void sample(const std::map<uint32_t, PausedThread>& wanted);
  void note_stop(const std::vector<PausedThread>& paused);
  bool has_seen_stop_lately() const;

  RecordQueue& records_;
  StackReader& reader_;
  StackTable& table_;
  PageFaults& faults_;
  CpuTimer& timer_;
  PauseCulprits culprits_{reader_};
  std::map<uint32_t, Watched> watched_;
  std::map<uint32_t, CulpritSampler> samplers_;
  uint32_t last_timed_ = 0;
  int64_t timed_ns_ = 0;
  int64_t look_ns_ = 0;
  TickScale scale_;
  Contenders stop_{};
  int64_t stopped_ns_ = 0, stop_seen_ns_ = 0;
};

}  // namespace gilmon
