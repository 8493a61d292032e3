#include "sample/watchdog.h"

#include <algorithm>
#include <cstdio>
#include <set>

#include "hooks/marks.h"
#include "worker.h"

namespace gilmon {
namespace {

std::string seconds(int64_t nanoseconds) {
  char text[32];
  std::snprintf(text, sizeof text, "%.1f s", static_cast<double>(nanoseconds) / kSecond);
  return text;
}

// Names come from the program and must not steer the terminal.
std::string printable(std::string text) {
  std::replace_if(
      text.begin(), text.end(), [](unsigned char byte) { return byte < ' ' || byte == 127; }, '?');
  return text;
}

}  // namespace

void Watchdog::check(int64_t contended_ns, const std::vector<NativeFrame>& holder_frames) {
  const int64_t last_step_ns = g_marks.last_step_ns;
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
    diagnose(contended_ns >= hang_after_ns_
                 ? "one hold of the GIL has kept a thread waiting for " + seconds(contended_ns)
                 : "no step for " + seconds(stepless_ns),
             holder_frames);
  }
  diagnosed_ = hanging;
  // If the steps have stopped too, that is about to be diagnosed.
  const bool steps_go_on = stepless_ns < hang_after_ns_ / 2;
  if (!hanging && steps_go_on && has_new_deadlock()) {
    diagnose("threads have been deadlocked for " + seconds(hang_after_ns_), holder_frames);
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
  const auto cycle = find_cycle(find_lock_owners(reader_.memory, reader_.frames, stuck));
  return !cycle.empty() && cycle != diagnosed_cycle_;
}

std::string Watchdog::label(uint32_t tid) const {
  return printable(threads_.name(tid)) + " (thread " + std::to_string(tid) + ")";
}

std::string Watchdog::describe_deadlock(const LockOwners& owners) const {
  std::string text;
  for (const uint32_t tid : diagnosed_cycle_) {
    text += text.empty() ? " Deadlock: " : "; ";
    text += label(tid) + " is blocked on a lock that " + label(owners.at(tid)) + " holds";
  }
  return text.empty() ? text : text + ".";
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

std::string Watchdog::describe(const PythonThread& thread,
                               const std::vector<NativeFrame>& if_running) {
  const std::optional<BlockedState> blocked = reader_.states.blocked_state(thread.tid);
  const std::string syscall = blocked ? syscall_name(blocked->syscall) : "";
  std::string text = !blocked          ? ", running"
                     : syscall.empty() ? ", blocked"
                                       : ", blocked in " + syscall;
  text += ":\n";
  constexpr size_t kMaxFrames = 24;
  std::vector<NativeFrame> native =
      blocked ? reader_.blocked_stack(thread.tid, *blocked) : if_running;
  native.resize(std::min(native.size(), kMaxFrames));
  for (const Symbol& symbol : symbolize(native)) {
    const std::string library = symbol.library.empty() ? "" : " [" + symbol.library + "]";
    text += "    " + printable(symbol.function + library) + "\n";
  }
  for (const PythonFrame& frame :
       reader_.python_stack(thread.state).value_or(PythonStack{}).frames) {
    text += "    " +
            printable(frame.function + " (" + frame.file + ":" + std::to_string(frame.line) + ")") +
            "\n";
  }
  return text;
}

void Watchdog::diagnose(const std::string& symptom, const std::vector<NativeFrame>& holder_frames) {
  const LockOwners owners = find_lock_owners(reader_.memory, reader_.frames, g_blocks.blocked());
  diagnosed_cycle_ = find_cycle(owners);
  const Hold hold = g_events.hold();
  const uint32_t holder = hold.since != 0 ? hold.tid : 0;
  std::set<uint32_t> waiters;
  std::string waiting;
  for (const Waiter& waiter : g_events.waiters()) {
    waiters.insert(waiter.tid);
    waiting += (waiting.empty() ? "" : ", ") + label(waiter.tid);
  }
  std::string text = "Hang: " + symptom + ". ";
  if (holder != 0) text += label(holder) + " holds the GIL. ";
  text += waiters.empty() ? "Nobody is waiting for the GIL." : "Waiting for it: " + waiting + ".";
  text += describe_deadlock(owners) + "\n";

  std::vector<PythonThread> threads = reader_.frames.threads();
  std::stable_partition(threads.begin(), threads.end(),
                        [&](const PythonThread& thread) { return thread.tid == holder; });
  for (const PythonThread& thread : threads) {
    if (threads_.name(thread.tid).rfind("gilmon-", 0) == 0 && thread.tid != holder) continue;
    text += "  " + label(thread.tid);
    if (thread.tid == holder) text += " holds the GIL";
    if (waiters.count(thread.tid) != 0) text += " waits for the GIL";
    if (const auto owner = owners.find(thread.tid); owner != owners.end()) {
      text += " waits for a lock that " + label(owner->second) + " holds";
    } else if (g_blocks.is_blocked(thread.tid)) {
      text += " waits for a lock, a queue or an event";
    }
    text += describe(thread, thread.tid == holder ? holder_frames : std::vector<NativeFrame>{});
  }
  records_.add(Note("hang").number("ticks", static_cast<int64_t>(ticks())).text("text", text));
  g_events.backlog_wakeup.send();
  print_to_stderr("gilmon: process " + std::to_string(getpid()) + ": " + text);
}

}  // namespace gilmon
