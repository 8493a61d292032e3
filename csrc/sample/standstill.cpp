#include "sample/standstill.h"

#include <algorithm>
#include <utility>

namespace gilmon {
namespace {

constexpr int64_t kLimit = 5 * kSecond, kLeastLimit = 400 * kMillisecond;
constexpr int64_t kPeriod = 100 * kMillisecond;

}  // namespace

void Standstill::begin(uint32_t leader) {
  leader_ = leader;
  if (began_ns_ != 0) return;
  began_ns_ = monotonic_ns();
  next_search_ns_ = due_ns_ = 0;
  cycle_.clear();
}

void Standstill::check(const Contenders& gil, int64_t contended_ns) {
  due_ns_ = monotonic_ns() + kPeriod;
  if (monotonic_ns() >= next_search_ns_) search_for_deadlock();
  judge(gil, contended_ns, kLimit);
}

void Standstill::conclude(const Contenders& gil, int64_t contended_ns) {
  const int64_t nearly_all_ns = (monotonic_ns() - began_ns_) / 10 * 9;
  if (began_ns_ == 0 || nearly_all_ns < kLeastLimit) return;
  search_for_deadlock();
  judge(gil, contended_ns, std::min(nearly_all_ns, kLimit));
}

// A thread that sleeps on a semaphore does so on a futex at the same address.
void Standstill::search_for_deadlock() {
  std::vector<BlockedThread> blocked;
  std::map<uint32_t, BlockedState> states;
  for (const PythonThread& thread : reader_.frames.threads()) {
    const std::optional<BlockedState> state = reader_.states.blocked_state(thread.tid);
    if (!state || state->syscall != SYS_futex) continue;
    states[thread.tid] = *state;
    const auto* semaphore = reinterpret_cast<const void*>(state->first_argument);
    blocked.push_back({0, thread.tid, 0, semaphore, nullptr, 0, 0});
  }
  owners_ = find_lock_owners(reader_.memory, reader_.frames, blocked, [&](const auto& thread) {
    return reader_.states.blocked_state(thread.tid) == states[thread.tid];
  });
  cycle_seen_ns_ = monotonic_ns();
  next_search_ns_ = cycle_seen_ns_ + kLimit;
  std::vector<uint32_t> cycle = find_cycle(owners_);
  if (cycle != cycle_) cycle_since_ns_ = cycle_seen_ns_;
  cycle_ = std::move(cycle);
}

void Standstill::judge(const Contenders& gil, int64_t contended_ns, int64_t limit_ns) {
  const bool has_new_spool = epoch_ != records_.epoch;
  epoch_ = records_.epoch;
  note_stillness(gil, limit_ns, has_new_spool);
  const int64_t deadlocked_ns = cycle_.empty() ? 0 : cycle_seen_ns_ - cycle_since_ns_;
  const Symptom symptom = contended_ns >= limit_ns    ? Symptom::kHold
                          : deadlocked_ns >= limit_ns ? Symptom::kDeadlock
                                                      : Symptom::kNone;
  const bool is_news = std::exchange(reported_, symptom) != symptom || has_new_spool;
  if (symptom == Symptom::kNone || !is_news) return;
  search_for_deadlock();
  const std::string what =
      symptom == Symptom::kHold ? long_hold(gil, contended_ns) : long_deadlock(deadlocked_ns);
  records_.add(
      Note("hang")
          .number("ticks", static_cast<int64_t>(ticks()))
          .number("by_visitor", 1)
          .text("text", "Hang: " + what + ". " + describe({gil, owners_, {}}, reader_, threads_)));
}

// A note with no text says that it is over.
void Standstill::note_stillness(const Contenders& gil, int64_t limit_ns, bool has_new_spool) {
  const int64_t since_ns = std::max(began_ns_, threads_.active_ns(leader_));
  const int64_t still_ns = monotonic_ns() - since_ns;
  const bool is_still = still_ns >= limit_ns || since_ns == noted_still_since_ns_;
  const bool is_news =
      std::exchange(noted_still_since_ns_, is_still ? since_ns : 0) != (is_still ? since_ns : 0);
  if (!is_news && !(is_still && has_new_spool)) return;
  Note note("standstill");
  note.number("ticks", static_cast<int64_t>(ticks())).number("ns", still_ns);
  if (is_still) {
    for (const PythonThread& thread : reader_.frames.threads()) {
      const auto stack = thread.tid == leader_ ? reader_.python_stack(thread.state) : std::nullopt;
      if (stack) note.number("stack", table_.id_of(*stack));
    }
    note.text("name", threads_.name(leader_));
    note.text("text", describe({gil, owners_, {}}, reader_, threads_));
  }
  records_.add(note);
}

}  // namespace gilmon
