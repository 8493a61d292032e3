// Records another process by looking at its GIL about once a millisecond. It only reads.
#pragma once

#include <random>

#include "attach/holder_sampler.h"
#include "attach/roster.h"
#include "attach/timeline.h"
#include "sample/standstill.h"
#include "worker.h"

namespace gilmon {

class OutsideRecorder {
 public:
  // `target.memory` must stay open for as long as this lives. Unless the target `has_our_libc`, its
  // count of waiters cannot be read, and the threads are asked at every look.
  OutsideRecorder(const Target& target, bool has_our_libc);

  // These three wait for a background thread, so callers release the GIL first.
  void open_spool(const std::string& path, const std::string& preamble);
  void close_spool(const std::string& path);
  // Returns an argument of a call on the main thread's stack, if it is a small number.
  std::optional<uint32_t> argument(const std::string& function, const std::string& name);

  // Whether its interpreter had a thread of its own when we attached. It has none while it starts,
  // nor between a vfork and its exec, when the memory is still its parent's.
  bool was_running() const { return was_running_; }
  // It has exited, or gone on to another program.
  bool has_ended() const { return has_ended_; }
  int64_t switch_interval_ns() const { return switch_interval_ns_; }

 private:
  int64_t turn();
  bool is_stopped();
  void look();
  void note_switches(uint64_t count, uint32_t taker, uint64_t since);
  void find_waiters(const GilState& gil, uint32_t holder, uint64_t since);
  void give_up_on_stranger(uint64_t when);
  void write(bool is_last = false);
  void adjust_pace();
  Contenders contenders() const { return {timeline_.holder(), timeline_.waiters(), {}}; }
  int64_t contended_ns() const;

  const Target target_;
  const bool trusts_count_;
  RecordQueue records_;
  ThreadRegistry threads_;
  Inspector inspector_{records_, threads_, target_};
  StackReader reader_{target_};
  StackTable table_{records_, inspector_};
  Encoder encoder_{records_, threads_};
  Roster roster_{records_, reader_, threads_};
  HolderSampler holders_{records_, reader_, table_};
  Standstill standstill_{records_, reader_, table_, threads_};
  Timeline timeline_;

  // The previous look.
  std::optional<GilState> gil_;
  uint32_t last_holder_ = 0;
  uint64_t looked_at_ = 0;
  int64_t looked_ns_ = 0, seen_going_ns_ = 0;
  // Since when the count has had a waiter that has not been found, or zero.
  uint64_t stranger_since_ = 0;
  // Since when this hold has kept someone waiting, or zero; and when one last did.
  int64_t contended_since_ns_ = 0, last_contended_ns_ = 0;
  // Time in which we did not look, or did not find who waited.
  int64_t missed_ns_ = 0;

  int64_t interval_ns_ = kMillisecond, written_ns_ = 0;
  int64_t paced_cpu_ns_ = 0, paced_looks_ = 0, looks_ = 0;
  std::minstd_rand chance_{std::random_device()()};
  bool was_running_ = false;
  std::atomic<bool> has_ended_{false};
  std::atomic<int64_t> switch_interval_ns_{0};
  Wakeup inspector_wakeup_, sampler_wakeup_;
  Worker inspector_thread_, sampler_thread_;
};

}  // namespace gilmon
