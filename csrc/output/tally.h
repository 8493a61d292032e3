// A monitor's figures, worked out from the events while they are recorded. Only the writer thread
// touches them.
#pragma once

#include <deque>
#include <unordered_map>

#include "hooks/event_log.h"
#include "output/holder_totals.h"
#include "sample/thread_registry.h"

namespace gilmon {

// The upper ends of a histogram's buckets. One more takes the rest.
constexpr std::array<int64_t, 14> kWaitBoundsUs{100,     250,       1'000,     2'500,     5'000,
                                                10'000,  25'000,    50'000,    100'000,   250'000,
                                                500'000, 1'000'000, 2'500'000, 10'000'000};

struct Totals {
  int64_t held_ns = 0;
  int64_t waited_ns = 0;
  int64_t max_wait_ns = 0;
  int64_t acquisitions = 0;
  int64_t waits = 0;
  // Only the watched thread has this: the time in which it or any of autograd's threads waited.
  int64_t team_waited_ns = 0;
};

struct ThreadTotals : HoldingThread {
  Totals totals;
  std::array<int64_t, kWaitBoundsUs.size() + 1> ended_waits{};
  int64_t threads = 1;  // More where ended threads share a row.
  bool is_victim = false;
  bool is_autograd = false;
  bool is_ours = false;
  void absorb(const ThreadTotals& other);
};

struct Cumulative {
  std::vector<ThreadTotals> threads;  // The watched one first.
  std::vector<HolderRow> holders;     // Only these are since the last call.
};

class Tally {
 public:
  Tally(const TickScale& scale, const ThreadRegistry& names, uint32_t watched_tid,
        int64_t threshold_ns, std::shared_ptr<Wakeup> long_wait);

  // Before the events among which they were taken.
  void expect(std::vector<Sighting> sightings);
  void event(uint32_t tid, EventKind kind, uint64_t when);
  void pause(uint32_t tid, uint64_t spent_ticks);
  void gap();
  void end_of_turn();

  // Both count the holds and waits that go on.
  // The watched thread's and all threads' totals since the last call.
  std::pair<Totals, Totals> take();
  Cumulative cumulative();

  // The longest wait that has passed the threshold.
  int64_t long_wait_ns = 0;

 private:
  struct OpenWait {
    uint64_t since;
    uint64_t counted_until;
    bool is_victims;
    bool is_teams;
  };
  template <typename Change>
  void update(ThreadTotals& thread, Change change) {
    if (!thread.is_ours) change(all_);
    change(thread.totals);
    if (thread.tid == watched_tid_) change(watched_);
  }
  ThreadTotals& thread_of(uint32_t tid);
  void describe(ThreadTotals& thread) const;
  void retire(ThreadTotals thread);
  int64_t advance(uint64_t& from, uint64_t to) const;
  void count_hold(uint64_t until);
  void end_hold(uint64_t when);
  void use_sightings(uint64_t until);
  void count_until_now();
  void count_team_wait(uint64_t until);
  int64_t count_wait(ThreadTotals& thread, OpenWait& wait, uint64_t until);
  void end_wait(ThreadTotals& thread, OpenWait& wait, uint64_t when);

  const TickScale& scale_;
  const ThreadRegistry& names_;
  uint32_t watched_tid_;
  int64_t threshold_ns_;
  std::shared_ptr<Wakeup> wakeup_;
  Totals watched_;
  Totals all_;

  std::unordered_map<uint32_t, ThreadTotals> living_;
  std::deque<ThreadTotals> ended_;
  std::map<std::string, ThreadTotals> ended_by_role_;
  ThreadTotals* latest_ = nullptr;
  uint32_t trainer_tid_ = 0;
  int64_t next_sweep_ns_ = 0;
  uint64_t drained_at_ = 0;  // All events up to here have been counted.

  std::unordered_map<uint32_t, OpenWait> waits_;
  int64_t victims_waiting_ = 0, team_waiting_ = 0;
  uint64_t team_counted_until_ = 0;
  ThreadTotals* holder_ = nullptr;
  uint64_t hold_began_ = 0, hold_counted_until_ = 0;
  HoldCost uncharged_;  // Of the current hold.
  std::deque<Sighting> sightings_;
  HolderTotals holders_;
};

}  // namespace gilmon
