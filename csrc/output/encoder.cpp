#include "output/encoder.h"

namespace gilmon {

std::string stop_note(uint64_t when, int64_t switch_interval_ns) {
  return Note("stop")
      .number("ticks", static_cast<int64_t>(when))
      .number("switch_interval_ns", switch_interval_ns)
      .line();
}

void Encoder::thread(uint32_t tid) {
  if (tid != kGap) seen_tids_.insert(tid);
  if (tid == tid_) return;
  if (tid == kGap) {
    forget_who_holds_and_waits();
    if (words_.empty()) begin_events(0);
  }
  tid_ = tid;
  if (!words_.empty()) words_.push_back(tid << 2 | kThreadSwitch);
}

// Each chunk stands alone: its base time, its first thread, then one word an event.
void Encoder::begin_events(uint64_t base) {
  end_events();
  words_ = {static_cast<uint32_t>(base), static_cast<uint32_t>(base >> 32),
            tid_ << 2 | kThreadSwitch};
  previous_ticks_ = base;
}

void Encoder::end_events() {
  append_chunk(chunks_, kEvents, words_.data(), words_.size() * sizeof(uint32_t));
  words_.clear();
  previous_ticks_ = 0;
  if (chunks_.size() >= kMaxWords * sizeof(uint32_t)) write_out();
}

// A hold or a wait that is under way has no event to come but its end, and may never have that.
// The base time is zero, which a reader takes for the start of the spool.
std::string Encoder::open_events() const {
  std::vector<uint32_t> words{0, 0};
  if (holder_ != 0) words.insert(words.end(), {holder_ << 2 | kThreadSwitch, kAcquire});
  for (const uint32_t tid : waiters_) words.insert(words.end(), {tid << 2 | kThreadSwitch, kWait});
  std::string chunk;
  if (words.size() > 2) append_chunk(chunk, kEvents, words.data(), words.size() * sizeof(uint32_t));
  return chunk;
}

std::string Encoder::heartbeat() {
  const struct {
    ClockReading clocks;
    uint64_t dropped;
  } beat{scale.update(), dropped};
  std::string chunk;
  append_chunk(chunk, kHeartbeat, &beat, sizeof beat);
  return chunk;
}

void Encoder::write_out() {
  chunks_ += heartbeat();
  for (auto& [name, spool] : spools_) {
    if (spool->rotate_for(chunks_.size())) {
      ++records_.epoch;
      const std::string names = threads_.name_notes() + records_.lasting();
      std::string start = heartbeat();
      append_chunk(start, kNotes, names.data(), names.size());
      spool->append(start);
    }
    spool->append(chunks_);
  }
  chunks_.clear();
}

void Encoder::add_queued() {
  end_events();
  for (const uint32_t tid : seen_tids_) threads_.add(tid);
  seen_tids_.clear();
  std::string notes;
  std::vector<Sample> samples;
  records_.take(notes, samples);
  append_chunk(chunks_, kNotes, notes.data(), notes.size());
  append_chunk(chunks_, kSamples, samples.data(), samples.size() * sizeof(Sample));
}

void Encoder::end_turn() {
  write_out();
  for (auto entry = spools_.begin(); entry != spools_.end();) {
    entry = entry->second->is_wanted() ? std::next(entry) : spools_.erase(entry);
  }
}

void Encoder::open(const std::string& name, std::unique_ptr<Outlet> spool) {
  spool->append(heartbeat() + open_events());
  spools_[name] = std::move(spool);
  records_.add_lines(threads_.name_notes() + records_.lasting());
  ++records_.epoch;
}

bool Encoder::close(const std::string& name, const std::string& last_notes) {
  const auto found = spools_.find(name);
  if (found == spools_.end()) return false;
  std::string chunk;
  append_chunk(chunk, kNotes, last_notes.data(), last_notes.size());
  found->second->append(chunk);
  const bool whole = !found->second->has_failed();
  spools_.erase(found);
  return whole;
}

}  // namespace gilmon
