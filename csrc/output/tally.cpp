#include "output/tally.h"

#include <algorithm>
#include <utility>

#include "hooks/marks.h"
#include "os/procfs.h"

namespace gilmon {
namespace {

// So many ended threads keep rows of their own. Older ones share one of so many rows, by role.
constexpr size_t kEndedRows = 50;
constexpr size_t kRoleRows = 50;

bool begins_with(const std::string& text, const char* prefix) { return text.rfind(prefix, 0) == 0; }

}  // namespace

void ThreadTotals::absorb(const ThreadTotals& other) {
  totals.held_ns += other.totals.held_ns;
  totals.waited_ns += other.totals.waited_ns;
  totals.max_wait_ns = std::max(totals.max_wait_ns, other.totals.max_wait_ns);
  totals.acquisitions += other.totals.acquisitions;
  totals.waits += other.totals.waits;
  for (size_t i = 0; i < ended_waits.size(); ++i) ended_waits[i] += other.ended_waits[i];
  threads += other.threads;
  is_victim |= other.is_victim;
}

Tally::Tally(const TickScale& scale, const ThreadRegistry& names, uint32_t watched_tid,
             int64_t threshold_ns, std::shared_ptr<Wakeup> long_wait)
    : scale_(scale),
      names_(names),
      watched_tid_(watched_tid),
      threshold_ns_(threshold_ns),
      wakeup_(std::move(long_wait)) {
  thread_of(watched_tid);
}

ThreadTotals& Tally::thread_of(uint32_t tid) {
  if (latest_ != nullptr && latest_->tid == tid) return *latest_;
  const auto [entry, is_new] = living_.try_emplace(tid);
  latest_ = &entry->second;
  if (is_new) {
    latest_->tid = tid;
    describe(*latest_);
  }
  return *latest_;
}

// The victims are those of a report: the threads that train, or all if there are no steps.
void Tally::describe(ThreadTotals& thread) const {
  if (std::string name = names_.python_name(thread.tid); !name.empty()) {
    thread.name = std::move(name);
  } else if (thread.name.empty()) {
    const std::string own = read_thread_file(thread.tid, "comm");
    thread.is_autograd = begins_with(own, "pt_autograd");
    thread.name = thread.is_autograd ? own.substr(0, own.find('\n'))
                                     : "native thread " + std::to_string(thread.tid);
  }
  const bool trains = thread.tid == trainer_tid_ || thread.is_autograd;
  // The listener runs the user's callback.
  thread.is_ours = begins_with(thread.name, "gilmon-") && thread.name != "gilmon-listen";
  thread.is_victim = !begins_with(thread.name, "gilmon-") && (trainer_tid_ == 0 || trains);
}

void Tally::retire(ThreadTotals thread) {
  holders_.give_up_on_samples(thread);
  ended_.push_back(std::move(thread));
  if (ended_.size() <= kEndedRows) return;
  ThreadTotals& oldest = ended_.front();
  oldest.tid = 0;
  oldest.name = role_of(oldest.name);
  if (ended_by_role_.size() >= kRoleRows && ended_by_role_.count(oldest.name) == 0) {
    oldest.name = "other threads";
  }
  const auto [row, is_new] = ended_by_role_.try_emplace(oldest.name, oldest);
  if (!is_new) row->second.absorb(oldest);
  ended_.pop_front();
}

void Tally::end_of_turn() {
  use_sightings(drained_at_);
  if (monotonic_ns() < next_sweep_ns_) return;
  next_sweep_ns_ = monotonic_ns() + kSecond;
  latest_ = nullptr;
  for (auto entry = living_.begin(); entry != living_.end();) {
    ThreadTotals& thread = entry->second;
    describe(thread);
    const bool is_needed = thread.tid == watched_tid_ || &thread == holder_;
    if (is_needed || waits_.count(thread.tid) != 0 || thread_exists(thread.tid, {})) {
      ++entry;
      continue;
    }
    retire(std::move(thread));
    entry = living_.erase(entry);
  }
}

int64_t Tally::advance(uint64_t& from, uint64_t to) const {
  if (to <= from) return 0;
  return scale_.duration_ns(static_cast<int64_t>(to - std::exchange(from, to)));
}

void Tally::count_hold(uint64_t until) {
  if (holder_ == nullptr) return;
  const int64_t held = advance(hold_counted_until_, until);
  update(*holder_, [&](Totals& totals) { totals.held_ns += held; });
  uncharged_.held_ns += held;
  uncharged_.caused_ns += held * victims_waiting_;
  if (victims_waiting_ != 0) uncharged_.contended_ns += held;
}

void Tally::end_hold(uint64_t when) {
  count_hold(when);
  if (holder_ != nullptr) holders_.end_hold(*holder_, std::exchange(uncharged_, {}));
  holder_ = nullptr;
}

int64_t Tally::count_wait(ThreadTotals& thread, OpenWait& wait, uint64_t until) {
  const int64_t waited = advance(wait.counted_until, until);
  const int64_t whole = scale_.duration_ns(static_cast<int64_t>(until - wait.since));
  update(thread, [&](Totals& totals) {
    totals.waited_ns += waited;
    totals.max_wait_ns = std::max(totals.max_wait_ns, whole);
  });
  return whole;
}

void Tally::end_wait(ThreadTotals& thread, OpenWait& wait, uint64_t when) {
  const int64_t whole = count_wait(thread, wait, when);
  size_t bucket = 0;
  while (bucket < kWaitBoundsUs.size() && whole > kWaitBoundsUs[bucket] * kMicrosecond) ++bucket;
  ++thread.ended_waits[bucket];
  if (whole < threshold_ns_) return;
  describe(thread);
  if (thread.is_ours) return;
  long_wait_ns = std::max(long_wait_ns, whole);
  wakeup_->send();
}

void Tally::expect(std::vector<Sighting> sightings) {
  drained_at_ = ticks();
  for (Sighting& sighting : sightings) sightings_.push_back(std::move(sighting));
  const uint32_t trainer = g_marks.last_step_ns != 0 ? g_marks.trainer_tid.load() : 0;
  if (std::exchange(trainer_tid_, trainer) == trainer) return;
  for (auto& [tid, thread] : living_) describe(thread);
}

void Tally::use_sightings(uint64_t until) {
  for (; !sightings_.empty() && sightings_.front().sample.ticks < until; sightings_.pop_front()) {
    const Sighting& sighting = sightings_.front();
    const Sample& sample = sighting.sample;
    if (sample.kind == kCpuStack) {
      holders_.add_native_stack(thread_of(sample.tid), sighting);
    } else if (holder_ != nullptr && holder_->tid == sample.tid && sample.ticks >= hold_began_) {
      // A thread's first event can be counted before the thread has announced its name.
      if (begins_with(holder_->name, "native thread ")) describe(*holder_);
      count_hold(sample.ticks);
      holders_.sample(*holder_, std::exchange(uncharged_, {}), sighting);
    }
  }
}

void Tally::event(uint32_t tid, EventKind kind, uint64_t when) {
  use_sightings(when);
  ThreadTotals& thread = thread_of(tid);
  if (kind == kWait) {
    const bool is_teams = tid == watched_tid_ || thread.is_autograd;
    if (!waits_.try_emplace(tid, OpenWait{when, when, thread.is_victim, is_teams}).second) return;
    if (is_teams && team_waiting_++ == 0) team_counted_until_ = when;
    count_hold(when);
    victims_waiting_ += thread.is_victim ? 1 : 0;
    update(thread, [](Totals& totals) { ++totals.waits; });
    return;
  }
  end_hold(when);
  if (kind != kAcquire) return;
  if (const auto wait = waits_.find(tid); wait != waits_.end()) {
    end_wait(thread, wait->second, when);
    victims_waiting_ -= wait->second.is_victims ? 1 : 0;
    if (wait->second.is_teams) count_team_wait(when);
    team_waiting_ -= wait->second.is_teams ? 1 : 0;
    waits_.erase(wait);
  }
  update(thread, [](Totals& totals) { ++totals.acquisitions; });
  holder_ = &thread;
  hold_began_ = hold_counted_until_ = when;
}

void Tally::pause(uint32_t tid, uint64_t spent_ticks) {
  ThreadTotals& thread = thread_of(tid);
  update(thread, [](Totals& totals) { ++totals.waits; });
  OpenWait wait{0, 0, false, false};
  end_wait(thread, wait, spent_ticks);
  if (tid != watched_tid_) return;
  const int64_t paused = scale_.duration_ns(static_cast<int64_t>(spent_ticks));
  update(thread, [&](Totals& totals) { totals.team_waited_ns += paused; });
}

void Tally::gap() {
  end_hold(0);
  waits_.clear();
  victims_waiting_ = team_waiting_ = 0;
}

void Tally::count_team_wait(uint64_t until) {
  if (team_waiting_ == 0) return;
  const int64_t waited = advance(team_counted_until_, until);
  update(thread_of(watched_tid_), [&](Totals& totals) { totals.team_waited_ns += waited; });
}

void Tally::count_until_now() {
  count_team_wait(drained_at_);
  count_hold(drained_at_);
  for (auto& [tid, wait] : waits_) {
    count_wait(thread_of(tid), wait, std::max(drained_at_, wait.since));
  }
}

std::pair<Totals, Totals> Tally::take() {
  count_until_now();
  return {std::exchange(watched_, {}), std::exchange(all_, {})};
}

Cumulative Tally::cumulative() {
  count_until_now();
  if (holder_ != nullptr) holders_.interrupt_hold(*holder_, std::exchange(uncharged_, {}));
  Cumulative result;
  for (auto& [tid, thread] : living_) {
    describe(thread);
    holders_.give_up_on_samples(thread);
    result.threads.insert(tid == watched_tid_ ? result.threads.begin() : result.threads.end(),
                          thread);
  }
  result.threads.insert(result.threads.end(), ended_.begin(), ended_.end());
  for (const auto& [role, threads] : ended_by_role_) result.threads.push_back(threads);
  result.holders = holders_.take();
  return result;
}

}  // namespace gilmon
