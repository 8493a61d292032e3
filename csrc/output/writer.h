// Drains the rings and the queued records into the spools and the live figures. Runs on one thread.
#pragma once

#include <optional>

#include "hooks/block_log.h"
#include "hooks/marks.h"
#include "hooks/pause_log.h"
#include "output/encoder.h"
#include "output/feed.h"
#include "output/tally.h"

namespace gilmon {

class Writer {
 public:
  Writer(RecordQueue& records, ThreadRegistry& threads)
      : encoder(records, threads), records_(records), threads_(threads) {}

  int64_t turn();
  bool has_consumers() const { return encoder.has_spools() || tally || survey || feed; }

  // Called by EventLog::drain.
  void thread(uint32_t tid) {
    if (tid == kGap) with_tallies([](Tally& each) { each.gap(); });
    tid_ = tid;
    encoder.thread(tid);
  }
  void event(EventKind kind, uint64_t when) {
    encoder.event(kind, when);
    with_tallies([&](Tally& each) { each.event(tid_, kind, when); });
    if (feed) feed->event(tid_, kind, when);
  }

  Encoder encoder;
  // The first is a monitor's, and experiments choose their trials by the second.
  std::optional<Tally> tally, survey;
  std::optional<Feed> feed;

 private:
  template <typename Work>
  void with_tallies(Work work) {
    if (tally) work(*tally);
    if (survey) work(*survey);
  }
  void add_pauses();

  RecordQueue& records_;
  ThreadRegistry& threads_;
  std::vector<Pause> pauses_;
  std::vector<Mark> marks_;
  std::vector<Block> blocks_;
  uint32_t tid_ = 0;
};

}  // namespace gilmon
