#include "attach/outside_recorder.h"

#include <utility>

namespace gilmon {
namespace {

// Means. The looks come at random, so that they cannot keep time with the program.
constexpr int64_t kShortestInterval = kMillisecond, kLongestInterval = 20 * kMillisecond;
// Most processes of a job are never contended, and are looked at less often.
constexpr int64_t kCalmInterval = 4 * kMillisecond, kCalmAfter = 3 * kSecond;
// Where looks are dear, they become rarer, so as to take one part in so many of a core.
constexpr int64_t kPartsOfACore = 36;
// Between two looks that are further apart, nothing is made up.
constexpr int64_t kLongestGap = 100 * kMillisecond;
constexpr int64_t kWritingPeriod = 100 * kMillisecond, kStopPeriod = 15 * kMillisecond;
constexpr int64_t kLooksPerCalmSample = 16;

}  // namespace

OutsideRecorder::OutsideRecorder(const Target& target, bool has_our_libc)
    : target_(target),
      trusts_count_(has_our_libc),
      inspector_thread_("gilmon-inspect", inspector_wakeup_, [this] { return inspector_.turn(); }),
      sampler_thread_("gilmon-sampler", sampler_wakeup_, [this] { return turn(); }) {
  sampler_thread_.call([this] {
    ask_for_prompt_wakeups();
    roster_.refresh();
    was_running_ = !roster_.is_empty();
    switch_interval_ns_ = read_gil(reader_.memory).value_or(GilState{}).switch_interval_ns;
  });
}

void OutsideRecorder::open_spool(const std::string& path, const std::string& preamble) {
  sampler_thread_.call([&] {
    write();
    encoder_.open(
        path, std::make_unique<Spool>(path, preamble, Spool::Limit{}, Rescue{"", "", target_.pid}));
    last_contended_ns_ = monotonic_ns();
  });
  inspector_thread_.call([this] { inspector_.catch_up(); });
}

void OutsideRecorder::close_spool(const std::string& path) {
  sampler_thread_.call([this] {
    if (has_ended_) return;
    roster_.refresh();
    standstill_.conclude(contenders(), contended_ns());
  });
  inspector_thread_.call([this] { inspector_.catch_up(); });
  sampler_thread_.call([&] {
    write(true);
    const uint64_t end = has_ended_ ? looked_at_ : ticks();
    encoder_.close(path, stop_note(end, switch_interval_ns_));
  });
}

std::optional<uint32_t> OutsideRecorder::argument(const std::string& function,
                                                  const std::string& name) {
  std::optional<uint32_t> number;
  sampler_thread_.call([&] {
    const auto main = static_cast<uint32_t>(target_.pid);
    if (roster_.state_of(main) == 0) roster_.refresh();
    number = reader_.frames.objects.small_number(
        reader_.frames.argument(roster_.state_of(main), function, name));
  });
  return number;
}

int64_t OutsideRecorder::contended_ns() const {
  return contended_since_ns_ == 0 ? 0 : monotonic_ns() - contended_since_ns_;
}

int64_t OutsideRecorder::turn() {
  if (has_ended_ || !encoder_.has_spools()) return kRestingInterval;
  table_.renew();
  if (is_stopped()) {
    write();
    return kWritingPeriod;
  }
  const bool is_first_look = !gil_;
  look();
  if (is_first_look && !has_ended_) {
    // The first look notes whoever had the GIL last, which must not count as a sign of life.
    write();
    standstill_.begin(static_cast<uint32_t>(target_.pid));
  }
  if (!has_ended_ && standstill_.is_due()) standstill_.check(contenders(), contended_ns());
  if (has_ended_ || looked_ns_ - written_ns_ >= kWritingPeriod) {
    write();
    adjust_pace();
  }
  const bool is_calm = looked_ns_ - last_contended_ns_ > kCalmAfter;
  const int64_t mean = std::max(interval_ns_, is_calm ? kCalmInterval : 0);
  return mean / 2 + static_cast<int64_t>(chance_()) % mean;
}

// Under Ctrl-Z or a scheduler's suspension, whoever happened to have the GIL keeps it.
bool OutsideRecorder::is_stopped() {
  const int64_t period_ns = timeline_.waiters().empty() ? kWritingPeriod : kStopPeriod;
  if (gil_ && monotonic_ns() - seen_going_ns_ < period_ns) return false;
  const std::string stat = reader_.files.read(static_cast<uint32_t>(target_.pid), "stat");
  const size_t name_end = stat.rfind(") ");
  if (name_end == std::string::npos || stat[name_end + 2] != 'T') {
    seen_going_ns_ = monotonic_ns();
    return false;
  }
  give_up_on_stranger(looked_at_);
  timeline_.end_all(looked_at_);
  contended_since_ns_ = 0;
  gil_.reset();
  standstill_.end();
  records_.add(
      Note("notice")
          .text("kind", "incomplete")
          .text("message", "Process " + std::to_string(target_.pid) +
                               " was stopped, as by Ctrl-Z, for some or all of the time."));
  return true;
}

void OutsideRecorder::adjust_pace() {
  const int64_t cpu_ns = read_clock(CLOCK_THREAD_CPUTIME_ID);
  const int64_t spent_ns = cpu_ns - std::exchange(paced_cpu_ns_, cpu_ns);
  const int64_t looks = std::max<int64_t>(looks_ - std::exchange(paced_looks_, looks_), 1);
  // Slowly, since the first look at a library or a thread is far dearer than those that follow.
  const int64_t wanted_ns = std::min(kPartsOfACore * spent_ns / looks, 2 * interval_ns_);
  interval_ns_ =
      std::clamp((3 * interval_ns_ + wanted_ns) / 4, kShortestInterval, kLongestInterval);
}

void OutsideRecorder::look() {
  std::optional<GilState> gil = read_gil(reader_.memory);
  const uint64_t now = ticks();
  const int64_t now_ns = monotonic_ns();
  if (!gil) {
    has_ended_ = true;
    return;
  }
  if (!trusts_count_) gil->sleepers.reset();
  if (gil->switch_interval_ns != 0) switch_interval_ns_ = gil->switch_interval_ns;
  const bool may_be_awaited =
      gil->sleepers != 0U || !timeline_.waiters().empty() || stranger_since_ != 0;
  const bool wants_frames = gil->is_locked && (may_be_awaited || looks_ % kLooksPerCalmSample == 0);
  const auto frames = wants_frames ? holders_.catch_frames(*gil) : std::nullopt;

  // Whatever has changed did so, on average, half way between the two looks.
  uint64_t since = gil_ ? looked_at_ + (now - looked_at_) / 2 : now;
  const uint64_t switches = gil_ ? gil->switches - gil_->switches : 1;
  if (gil_ && switches != 0 && now_ns - looked_ns_ > kLongestGap) {
    give_up_on_stranger(looked_at_);
    timeline_.end_all(looked_at_);
    missed_ns_ += now_ns - looked_ns_;
    since = now;
  }
  // A new thread often has the state of one that has ended, and then no switch is counted.
  const bool may_be_another =
      switches != 0 || wants_frames || (gil->is_locked && gil_ && !gil_->is_locked);
  if (may_be_another || last_holder_ == 0) last_holder_ = roster_.identify(gil->last_holder);
  if (switches != 0) note_switches(switches, last_holder_, since);
  // One look may catch a waiter between two sleeps. After two, it is no longer there.
  const auto lacks_some = [&](const GilState& state) {
    return state.sleepers.value_or(UINT32_MAX) < timeline_.waiters().size();
  };
  if (switches == 0 && lacks_some(*gil) && gil_ && lacks_some(*gil_)) timeline_.end_all(since);
  const uint32_t holder = gil->is_locked ? last_holder_ : 0;
  if (holder != timeline_.holder()) timeline_.begin_hold(holder, since);
  find_waiters(*gil, holder, since);

  const bool is_contended = holder != 0 && (!timeline_.waiters().empty() || stranger_since_ != 0);
  if (is_contended && (contended_since_ns_ == 0 || switches != 0)) {
    // A thread that gives the GIL up and takes it back leaves no trace unless someone waits. So
    // only from now on is this known to be one hold.
    if (switches == 0 && gil_ && gil_->is_locked) timeline_.begin_hold(holder, since);
    contended_since_ns_ = now_ns;
  }
  if (!is_contended) contended_since_ns_ = 0;
  if (is_contended) last_contended_ns_ = now_ns;
  holders_.follow_collector(holder, since);
  if (frames && holder != 0) holders_.sample(*gil, *frames, holder, now, is_contended);
  gil_ = gil;
  looked_at_ = now;
  looked_ns_ = now_ns;
  ++looks_;
}

// After one switch, only the `taker` has had its turn. After more, anyone may have, and those who
// wait now are taken to wait anew: joining their waits would make up long stalls.
void OutsideRecorder::note_switches(uint64_t count, uint32_t taker, uint64_t since) {
  const std::vector<uint32_t>& waiters = timeline_.waiters();
  const bool was_known = std::count(waiters.begin(), waiters.end(), taker) != 0;
  if (stranger_since_ != 0 && count == 1 && taker != 0 && !was_known) {
    timeline_.begin_wait(taker, std::exchange(stranger_since_, 0), 0);
  }
  give_up_on_stranger(since);
  timeline_.begin_hold(0, since);
  // A taker that is gone already may have been any of them.
  if (count > 1 || taker == 0) timeline_.end_all(since);
  // Even if it has let go again, which is the one sign of life of a thread that seldom runs.
  if (taker != 0) timeline_.begin_hold(taker, since);
}

void OutsideRecorder::give_up_on_stranger(uint64_t when) {
  if (stranger_since_ == 0) return;
  missed_ns_ += encoder_.scale.duration_ns(static_cast<int64_t>(when - stranger_since_));
  stranger_since_ = 0;
}

// A waiter stays one until the GIL changes hands, so only those beyond the known are looked for.
void OutsideRecorder::find_waiters(const GilState& gil, uint32_t holder, uint64_t since) {
  std::vector<uint32_t> known = timeline_.waiters();
  const size_t count = gil.sleepers.value_or(holder != 0 ? known.size() + 1 : 0);
  if (count <= known.size()) return;
  const size_t wanted = gil.sleepers ? count - known.size() : SIZE_MAX;
  known.push_back(holder);
  // One that is just being woken is counted and cannot be found, but is gone by the next look.
  const bool is_thorough = stranger_since_ != 0 || !gil.sleepers || !gil_;
  const std::vector<uint32_t> found = roster_.find_waiters(wanted, known, is_thorough);
  for (const uint32_t tid : found) {
    const auto frames = reader_.frames.raw_frames(roster_.state_of(tid));
    const auto place = frames ? table_.place_of(*frames, reader_.frames) : std::nullopt;
    // If the GIL has changed hands meanwhile, the thread may have moved on.
    const bool stands = read_gil(reader_.memory).value_or(GilState{}).switches == gil.switches;
    const uint64_t began = stranger_since_ != 0 ? std::exchange(stranger_since_, 0) : since;
    timeline_.begin_wait(tid, began, place && stands ? place->stack : 0);
  }
  if (gil.sleepers && found.size() < wanted && stranger_since_ == 0) stranger_since_ = since;
}

void OutsideRecorder::write(bool is_last) {
  written_ns_ = monotonic_ns();
  encoder_.scale.update();
  const bool is_overdue =
      encoder_.scale.duration_ns(static_cast<int64_t>(ticks() - stranger_since_)) > kSecond;
  if (is_last || is_overdue) give_up_on_stranger(looked_at_);
  timeline_.write_until(stranger_since_ != 0 ? stranger_since_ : UINT64_MAX, encoder_, records_);
  if (missed_ns_ != 0) {
    records_.add(Note("missed")
                     .number("ticks", static_cast<int64_t>(looked_at_))
                     .number("ns", std::exchange(missed_ns_, 0)));
  }
  encoder_.add_queued();
  encoder_.add(kMarks, std::exchange(holders_.marks, {}));
  encoder_.end_turn();
}

}  // namespace gilmon
