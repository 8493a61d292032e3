// Drains the rings and the queued records into every open spool. Runs on one thread.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>

#include "hooks/block_log.h"
#include "hooks/marks.h"
#include "output/live_figures.h"
#include "output/record_queue.h"
#include "output/spool.h"
#include "sample/thread_registry.h"

namespace gilmon {

class Writer {
 public:
  Writer(RecordQueue& records, ThreadRegistry& threads) : records_(records), threads_(threads) {}

  int64_t turn();
  void open(const std::string& path, const std::string& preamble, uint64_t size_limit);
  // False if the spool had stopped taking data.
  bool close(const std::string& path, const std::string& last_notes);
  bool has_consumers() const { return !spools_.empty() || tally || feed; }

  // Called by EventLog::drain.
  void thread(uint32_t tid);
  void event(EventKind kind, uint64_t when) {
    if (when - previous_ticks_ >= kMaxDelta || words_.size() >= kMaxWords) begin_events(when);
    words_.push_back(static_cast<uint32_t>(when - previous_ticks_) << 2 | kind);
    previous_ticks_ = when;
    if (tally) tally->event(tid_, kind, when);
    if (feed) feed->event(tid_, kind, when);
  }

  TickScale scale;
  std::optional<Tally> tally;
  std::optional<Feed> feed;

 private:
  static constexpr uint64_t kMaxDelta = 1 << 30;
  static constexpr size_t kMaxWords = 1 << 15;

  void begin_events(uint64_t base);
  void end_events();
  void write_out();
  std::string heartbeat();
  template <typename Log, typename Record>
  void append_records(ChunkKind kind, Log& log, std::vector<Record>& records);

  RecordQueue& records_;
  ThreadRegistry& threads_;
  std::map<std::string, std::unique_ptr<Spool>> spools_;
  std::string chunks_;
  std::vector<uint32_t> words_;
  std::vector<Mark> marks_;
  std::vector<Block> blocks_;
  std::set<uint32_t> seen_tids_;
  uint64_t previous_ticks_ = 0;
  uint32_t tid_ = 0;
};

}  // namespace gilmon
