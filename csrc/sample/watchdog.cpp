#include "sample/watchdog.h"

#include <algorithm>

#include "hooks/marks.h"
#include "worker.h"

namespace gilmon {

void Watchdog::check(int64_t contended_ns, const std::function<Contenders()>& contenders) {
  // In an armed process, the last step may be that of a loop that is long over.
  const int64_t last_step_ns =
      g_marks.last_step_ns >= on_since_ns_ ? g_marks.last_step_ns.load() : 0;
  const int64_t stepless_ns = last_step_ns == 0 ? 0 : monotonic_ns() - last_step_ns;
  if (last_step_ns != seen_step_ns_) {
    seen_step_ns_ = last_step_ns;
    next_whereabouts_ns_ = 500 * kMillisecond;
  }
  // A rank that hangs in a collective is usually killed, so its position is noted ahead of time.
  if (last_step_ns != 0 && stepless_ns >= next_whereabouts_ns_) {
    next_whereabouts_ns_ = stepless_ns * 3 / 2;
    note_whereabouts();
  }

  const bool hanging = hang_after_ns_ != 0 && std::max(contended_ns, stepless_ns) >= hang_after_ns_;
  if (hanging && !diagnosed_) {
    const Contenders now = contenders();
    diagnose(contended_ns >= hang_after_ns_ ? long_hold(now, contended_ns)
                                            : "no step for " + seconds(stepless_ns),
             now);
  }
  diagnosed_ = hanging;
  // If the steps have stopped too, that is about to be diagnosed.
  const bool steps_go_on = stepless_ns < hang_after_ns_ / 2;
  if (!hanging && steps_go_on && has_new_deadlock()) {
    diagnose(long_deadlock(hang_after_ns_), contenders());
  }
}

// A thread that has nothing to do is blocked for long too, so only a cycle is a hang. One can close
// only with a new block.
bool Watchdog::has_new_deadlock() {
  if (monotonic_ns() < next_search_ns_) return false;
  next_search_ns_ = monotonic_ns() + hang_after_ns_ / 4;
  const uint64_t now = scale_.update().ticks, searched_until = searched_until_;
  std::vector<BlockedThread> stuck;
  for (const BlockedThread& thread : g_blocks.blocked()) {
    if (scale_.duration_ns(static_cast<int64_t>(now - thread.since)) < hang_after_ns_) continue;
    stuck.push_back(thread);
    searched_until_ = std::max(searched_until_, thread.since);
  }
  if (searched_until_ == searched_until) return false;
  const auto cycle = find_cycle(owners_of_locks(stuck));
  return !cycle.empty() && cycle != diagnosed_cycle_;
}

LockOwners Watchdog::owners_of_locks(const std::vector<BlockedThread>& blocked) {
  return find_lock_owners(reader_.memory, reader_.frames, blocked, [](const BlockedThread& thread) {
    return g_blocks.still_blocked(thread);
  });
}

void Watchdog::note_whereabouts() {
  for (const PythonThread& thread : reader_.frames.threads()) {
    if (const auto stack = reader_.python_stack(thread.state)) {
      records_.add(Note("whereabouts")
                       .number("tid", thread.tid)
                       .number("ticks", static_cast<int64_t>(ticks()))
                       .number("stack", table_.id_of(*stack)));
    }
  }
}

void Watchdog::diagnose(const std::string& symptom, const Contenders& contenders) {
  const std::vector<BlockedThread> blocked = g_blocks.blocked();
  Standing standing{contenders, owners_of_locks(blocked), {}};
  for (const BlockedThread& thread : blocked) {
    if (thread.semaphore != nullptr) standing.on_locks.insert(thread.tid);
  }
  diagnosed_cycle_ = find_cycle(standing.owners);
  const std::string text = "Hang: " + symptom + ". " + describe(standing, reader_, threads_);
  records_.add(Note("hang").number("ticks", static_cast<int64_t>(ticks())).text("text", text));
  g_events.backlog_wakeup.send();
  print_to_stderr("gilmon: process " + std::to_string(getpid()) + ": " + text);
}

}  // namespace gilmon
