#include "output/writer.h"

namespace gilmon {

void Writer::thread(uint32_t tid) {
  if (tid != kGap) seen_tids_.insert(tid);
  if (tid == tid_) return;
  if (tid == kGap) {
    if (tally) tally->gap();
    if (words_.empty()) begin_events(0);
  }
  tid_ = tid;
  if (!words_.empty()) words_.push_back(tid << 2 | kThreadSwitch);
}

// Each chunk stands alone: its base time, its first thread, then one word an event.
void Writer::begin_events(uint64_t base) {
  end_events();
  words_ = {static_cast<uint32_t>(base), static_cast<uint32_t>(base >> 32),
            tid_ << 2 | kThreadSwitch};
  previous_ticks_ = base;
}

void Writer::end_events() {
  append_chunk(chunks_, kEvents, words_.data(), words_.size() * sizeof(uint32_t));
  words_.clear();
  previous_ticks_ = 0;
  if (chunks_.size() >= kMaxWords * sizeof(uint32_t)) write_out();
}

std::string Writer::heartbeat() {
  const struct {
    ClockReading clocks;
    uint64_t dropped;
  } beat{scale.update(), g_events.dropped() + g_marks.dropped() + g_blocks.dropped()};
  std::string chunk;
  append_chunk(chunk, kHeartbeat, &beat, sizeof beat);
  return chunk;
}

void Writer::write_out() {
  chunks_ += heartbeat();
  for (auto& [path, spool] : spools_) {
    if (spool->would_overflow(chunks_.size())) {
      spool->rotate();
      ++records_.epoch;
      const std::string names = threads_.name_notes();
      std::string start = heartbeat();
      append_chunk(start, kNotes, names.data(), names.size());
      spool->append(start);
    }
    spool->append(chunks_);
  }
  chunks_.clear();
}

template <typename Log, typename Record>
void Writer::append_records(ChunkKind kind, Log& log, std::vector<Record>& records) {
  records.clear();
  log.drain(records);
  constexpr size_t kPerChunk = (128 << 10) / sizeof(Record);
  for (size_t done = 0; done < records.size(); done += kPerChunk) {
    if (done != 0) write_out();
    const size_t count = std::min(kPerChunk, records.size() - done);
    append_chunk(chunks_, kind, &records[done], count * sizeof(Record));
  }
}

int64_t Writer::turn() {
  scale.update();
  g_events.drain(*this);
  end_events();
  for (const uint32_t tid : seen_tids_) threads_.add(tid);
  seen_tids_.clear();

  std::string notes;
  std::vector<Sample> samples;
  records_.take(notes, samples);
  append_chunk(chunks_, kNotes, notes.data(), notes.size());
  append_chunk(chunks_, kSamples, samples.data(), samples.size() * sizeof(Sample));
  append_records(kMarks, g_marks, marks_);
  append_records(kBlocks, g_blocks, blocks_);
  write_out();

  for (auto entry = spools_.begin(); entry != spools_.end();) {
    entry = entry->second->is_wanted() ? std::next(entry) : spools_.erase(entry);
  }
  if (feed) feed->end_of_turn();
  // What a kill can lose.
  return (feed ? 20 : 50) * kMillisecond;
}

void Writer::open(const std::string& path, const std::string& preamble, uint64_t size_limit) {
  auto spool = std::make_unique<Spool>(path, preamble, size_limit);
  spool->append(heartbeat());
  spools_[path] = std::move(spool);
  records_.add_lines(threads_.name_notes());
  ++records_.epoch;
}

bool Writer::close(const std::string& path, const std::string& last_notes) {
  const auto found = spools_.find(path);
  if (found == spools_.end()) return false;
  std::string chunk;
  append_chunk(chunk, kNotes, last_notes.data(), last_notes.size());
  found->second->append(chunk);
  const bool whole = !found->second->has_failed();
  spools_.erase(found);
  return whole;
}

}  // namespace gilmon
