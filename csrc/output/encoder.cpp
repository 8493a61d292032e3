#include "output/encoder.h"

#include <utility>

namespace gilmon {
namespace {

std::string events_chunk(uint64_t base, std::vector<uint32_t> words) {
  words.insert(words.begin(), {static_cast<uint32_t>(base), static_cast<uint32_t>(base >> 32)});
  std::string chunk;
  if (words.size() > 2) append_chunk(chunk, kEvents, words.data(), words.size() * sizeof(uint32_t));
  return chunk;
}

std::string notes_chunk(const std::string& notes) {
  std::string chunk;
  append_chunk(chunk, kNotes, notes.data(), notes.size());
  return chunk;
}

}  // namespace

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
  if (chunks_.size() >= kMaxWords * sizeof(uint32_t)) write_out();
}

// A hold or a wait that is under way has no event to come but its end, and may never have that.
std::string Encoder::open_events(uint64_t base) const {
  std::vector<uint32_t> words;
  if (holder_ != 0) words.insert(words.end(), {holder_ << 2 | kThreadSwitch, kAcquire});
  for (const uint32_t tid : waiters_) words.insert(words.end(), {tid << 2 | kThreadSwitch, kWait});
  return events_chunk(base, words);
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

// What a spool needs if it lacks all that came before.
std::string Encoder::fresh_start() {
  ++records_.epoch;
  return heartbeat() + notes_chunk(threads_.name_notes() + records_.lasting());
}

void Encoder::write_out() {
  chunks_ += heartbeat();
  for (auto& [name, output] : spools_) {
    if (output.gap_since != 0) continue;
    const Outlet::Room room = output.spool->make_room(chunks_.size());
    if (room == Outlet::Room::kNone) {
      output.gap_since = written_until_;
      continue;
    }
    if (room == Outlet::Room::kInNewFile) output.spool->append(fresh_start());
    output.spool->append(chunks_);
  }
  chunks_.clear();
  written_until_ = ticks();
}

// Only between two turns, when it is known who holds and who waits.
void Encoder::look_after(Output& output, bool is_urgent) {
  Outlet& spool = *output.spool;
  if (spool.look_after(is_urgent)) {
    const std::string loss = Note("lost").line();
    spool.append(fresh_start() + open_events(0) + notes_chunk(loss));
    output.gap_since = 0;
  } else if (output.gap_since != 0 && spool.has_caught_up()) {
    // A gap lasts until the next event, and a release is one that begins nothing.
    const uint64_t now = ticks();
    const auto anyone = static_cast<uint32_t>(getpid());
    spool.append(events_chunk(std::exchange(output.gap_since, 0), {kGap << 2 | kThreadSwitch}) +
                 events_chunk(now, {anyone << 2 | kThreadSwitch, kRelease}) + open_events(now));
    spool.append(fresh_start());
  }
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
    look_after(entry->second, false);
    entry = entry->second.spool->is_wanted() ? std::next(entry) : spools_.erase(entry);
  }
}

void Encoder::open(const std::string& name, std::unique_ptr<Outlet> spool) {
  // A reader takes the base time zero for the start of the spool.
  spool->append(fresh_start() + open_events(0));
  spools_[name] = {std::move(spool)};
  written_until_ = ticks();
}

Encoder::Whereabouts Encoder::locate(const std::string& name) {
  const auto found = spools_.find(name);
  if (found == spools_.end()) return {};
  Output& output = found->second;
  look_after(output, true);
  return {output.spool->path(), output.gap_since == 0 && output.spool->has_caught_up()};
}

void Encoder::add_to_childs_spools(const std::string& notes) {
  for (auto& [name, output] : spools_) {
    if (!output.spool->is_a_childs()) continue;
    look_after(output, true);
    output.spool->append(notes_chunk(notes));
  }
}

Encoder::Whereabouts Encoder::close(const std::string& name, const std::string& last_notes) {
  const std::string path = locate(name).path;
  const auto entry = spools_.extract(name);
  if (entry.empty()) return {};
  Outlet& spool = *entry.mapped().spool;
  if (entry.mapped().gap_since == 0) spool.append(notes_chunk(last_notes));
  return {path, spool.has_caught_up()};
}

}  // namespace gilmon
