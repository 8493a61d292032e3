// Samples whoever is in another thread's way, only while someone waits. Runs on one thread.
#pragma once

#include "hooks/event_log.h"
#include "sample/block_sampler.h"
#include "sample/loop_sampler.h"
#include "sample/pause_sampler.h"
#include "sample/standstill.h"
#include "sample/watchdog.h"

namespace gilmon {

class Sampler {
 public:
  Sampler(RecordQueue& records, Inspector& inspector, const ThreadRegistry& threads)
      : records_(records),
        table_(records, inspector),
        watchdog_(records, reader_, table_, threads),
        standstill_(records, reader_, table_, threads) {
    holder_.is_tallied = true;
  }

  int64_t turn();
  // Runs in place of a turn, while nothing takes the records.
  int64_t rest();
  void conclude_standstill();
  void catch_up() {
    turn();
    blocks_.note_open_blocks(ticks());
    loops_.catch_up();
  }
  void finish() { timer_.cancel(); }
  Watchdog& watchdog() { return watchdog_; }
  Standstill& standstill() { return standstill_; }

 private:
  void sample_holder();
  void sample_waiters();
  int64_t interval_in(const Hold& hold);
  Contenders contenders() const;
  int64_t contended_ns() const;

  RecordQueue& records_;
  StackReader reader_;
  StackTable table_;
  Watchdog watchdog_;
  Standstill standstill_;
  BlockSampler blocks_{records_, reader_, table_};
  CpuTimer timer_;
  PageFaults faults_{reader_.states};
  CulpritSampler holder_{records_, reader_, table_, faults_};
  PauseSampler pauses_{records_, reader_, table_, faults_, timer_};
  LoopSampler loops_{records_, reader_, table_, faults_, timer_};
  std::minstd_rand chance_;
  uint64_t contended_hold_ = 0;
  int64_t contended_since_ns_ = 0;
  uint64_t newest_waiter_ = 0;
  uint32_t wakeups_ = 0;
  bool was_contended_ = false;
  bool listens_ = false;  // For the beginning of a wait.
  bool tuned_ = false;
};

}  // namespace gilmon
