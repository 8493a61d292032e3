// Turns events and records into chunks, and hands them to every open spool. Runs on one thread.
#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <set>

#include "hooks/event_log.h"
#include "output/record_queue.h"
#include "output/spool.h"
#include "sample/thread_registry.h"

namespace gilmon {

// The note that ends a spool whose recording went well.
std::string stop_note(uint64_t when, int64_t switch_interval_ns);

class Encoder {
 public:
  Encoder(RecordQueue& records, ThreadRegistry& threads) : records_(records), threads_(threads) {}

  void open(const std::string& name, std::unique_ptr<Outlet> spool);
  struct Whereabouts {
    std::string path;            // Empty if there is no such spool.
    bool has_caught_up = false;  // False while the disk does not take its latest data.
  };
  Whereabouts locate(const std::string& name);
  Whereabouts close(const std::string& name, const std::string& last_notes);
  // Adds the notes to the spools that this process writes for its ancestors.
  void add_to_childs_spools(const std::string& notes);
  bool has_spools() const { return !spools_.empty(); }

  // The events that follow are this thread's. With `kGap`, some are missing here.
  void thread(uint32_t tid);
  void event(EventKind kind, uint64_t when) {
    if (words_.empty() || words_.size() >= kMaxWords || when - previous_ticks_ >= kMaxDelta) {
      begin_events(when);
    }
    words_.push_back(static_cast<uint32_t>(when - previous_ticks_) << 2 | kind);
    previous_ticks_ = when;
    if (kind == kWait) {
      waiters_.insert(tid_);
    } else {
      holder_ = kind == kAcquire ? tid_ : 0;
      if (!waiters_.empty()) waiters_.erase(tid_);
    }
  }
  void forget_who_holds_and_waits() {
    holder_ = 0;
    waiters_.clear();
  }

  // After the events of a turn: the queued notes and samples, any other records, and the end.
  void add_queued();
  template <typename Record>
  void add(ChunkKind kind, const std::vector<Record>& records) {
    constexpr size_t kPerChunk = (128 << 10) / sizeof(Record);
    for (size_t done = 0; done < records.size(); done += kPerChunk) {
      if (done != 0) write_out();
      const size_t count = std::min(kPerChunk, records.size() - done);
      append_chunk(chunks_, kind, &records[done], count * sizeof(Record));
    }
  }
  void end_turn();

  TickScale scale;
  uint64_t dropped = 0;

 private:
  static constexpr uint64_t kMaxDelta = 1 << 30;
  static constexpr size_t kMaxWords = 1 << 15;

  struct Output {
    std::unique_ptr<Outlet> spool;
    // The time from which it has missed all data, or zero.
    uint64_t gap_since = 0;
  };

  void begin_events(uint64_t base);
  void end_events();
  void write_out();
  std::string heartbeat();
  std::string open_events(uint64_t base) const;
  std::string fresh_start();
  void look_after(Output& output, bool is_urgent);

  RecordQueue& records_;
  ThreadRegistry& threads_;
  std::map<std::string, Output> spools_;
  uint64_t written_until_ = 0;
  std::string chunks_;
  std::vector<uint32_t> words_;
  std::set<uint32_t> seen_tids_;
  uint64_t previous_ticks_ = 0;
  uint32_t tid_ = 0;
  uint32_t holder_ = 0;
  std::set<uint32_t> waiters_;
};

}  // namespace gilmon
