#include "attach/roster.h"

#include <sys/syscall.h>

#include <algorithm>

namespace gilmon {
namespace {

constexpr size_t kMostRecent = 32, kMostMembers = 4096;
// Thorough searches get one part in so many of a core, and may save up for a few thousand threads.
constexpr int64_t kSearchParts = 100, kMostSaved = 50 * kMillisecond;
// At one look. The search goes on at the next.
constexpr int64_t kShortestSearch = 200 * kMicrosecond, kLongestSearch = 5 * kMillisecond;
constexpr int64_t kNameLasts = 2 * kSecond, kNoNameLasts = 20 * kMillisecond;
constexpr size_t kLongestName = 256;

bool has(const std::vector<uint32_t>& tids, uint32_t tid) {
  return std::find(tids.begin(), tids.end(), tid) != tids.end();
}

}  // namespace

void Roster::refresh() {
  std::map<uint32_t, Member> listed;
  for (const PythonThread& thread : reader_.frames.threads()) {
    if (enrol(thread)) listed[thread.tid] = members_[thread.tid];
  }
  members_ = std::move(listed);
  has_begun_ = true;
}

// The memory may say anything, so the kernel has to know the thread too.
bool Roster::enrol(const PythonThread& thread) {
  const bool is_new = members_.count(thread.tid) == 0;
  if (is_new && !thread_exists(thread.tid, reader_.memory.target)) return false;
  Member& member = members_[thread.tid];
  member.state = thread.state;
  if (is_new) read_name(thread.tid, member);
  return true;
}

void Roster::read_name(uint32_t tid, Member& member) {
  std::string name = "MainThread";
  if (tid != static_cast<uint32_t>(reader_.memory.target.pid)) {
    ObjectReader& objects = reader_.frames.objects;
    const uintptr_t thread = reader_.frames.argument(member.state, "_bootstrap", "self");
    if (!objects.read_text(objects.attribute(thread, "_name"), name)) name.clear();
    name.resize(std::min(name.size(), kLongestName));
  }
  const bool may_be_starting = name.empty() && member.name_due_ns == 0;
  member.name_due_ns = monotonic_ns() + (may_be_starting ? kNoNameLasts : kNameLasts);
  if (name.empty() || name == member.name) return;
  const bool is_born = has_begun_ && member.name.empty();
  member.name = name;
  records_.add(registry_.set_name(tid, name, is_born));
}

void Roster::note_activity(uint32_t tid) {
  if (Member& member = members_[tid]; monotonic_ns() >= member.name_due_ns) read_name(tid, member);
  recent_.erase(std::remove(recent_.begin(), recent_.end(), tid), recent_.end());
  recent_.push_front(tid);
  if (recent_.size() > kMostRecent) recent_.pop_back();
}

uint32_t Roster::identify(uintptr_t thread_state) {
  if (members_.size() > kMostMembers) refresh();
  const std::optional<PythonThread> thread = reader_.frames.thread(thread_state);
  if (!thread || !enrol(*thread)) return 0;
  note_activity(thread->tid);
  return thread->tid;
}

uintptr_t Roster::state_of(uint32_t tid) const {
  const auto found = members_.find(tid);
  return found == members_.end() ? 0 : found->second.state;
}

bool Roster::is_waiting(const std::optional<BlockedState>& state) const {
  return state && state->syscall == SYS_futex &&
         is_wait_for_gil(state->first_argument, reader_.memory.target);
}

std::vector<uint32_t> Roster::find_waiters(size_t count, const std::vector<uint32_t>& known,
                                           bool thorough) {
  std::vector<uint32_t> found;
  for (auto tid = recent_.begin(); tid != recent_.end() && found.size() < count; ++tid) {
    if (!has(known, *tid) && is_waiting(reader_.states.blocked_state(*tid))) found.push_back(*tid);
  }
  if (thorough && found.size() < count) search(count, known, found);
  for (const uint32_t tid : found) note_activity(tid);
  return found;
}

void Roster::search(size_t count, const std::vector<uint32_t>& known,
                    std::vector<uint32_t>& found) {
  const int64_t began_ns = monotonic_ns();
  in_credit_from_ns_ = std::max(in_credit_from_ns_, began_ns - kSearchParts * kMostSaved);
  const int64_t credit_ns = (began_ns - in_credit_from_ns_) / kSearchParts;
  if (credit_ns < kShortestSearch) return;

  // Not the wall clock: on a busy host, losing the core once would use up all that was saved.
  const int64_t cpu_ns = read_clock(CLOCK_THREAD_CPUTIME_ID);
  if (unasked_.empty()) {
    refresh();
    for (const auto& [tid, member] : members_) unasked_.push_back(tid);
  }
  const int64_t deadline_ns = began_ns + std::min(credit_ns, kLongestSearch);
  while (!unasked_.empty() && found.size() < count && monotonic_ns() < deadline_ns) {
    const uint32_t tid = unasked_.back();
    unasked_.pop_back();
    if (has(known, tid) || has(found, tid)) continue;
    const std::optional<BlockedState> state = reader_.states.blocked_state(tid);
    if (is_waiting(state)) found.push_back(tid);
    // A waiter wakes every few milliseconds, and looks as if it ran until it has had a core.
    if (!state && std::count(recent_.begin(), recent_.end(), tid) == 0) {
      if (recent_.size() == kMostRecent) recent_.pop_back();
      recent_.push_back(tid);
    }
  }
  if (found.size() == count) unasked_.clear();
  in_credit_from_ns_ += kSearchParts * (read_clock(CLOCK_THREAD_CPUTIME_ID) - cpu_ns);
}

}  // namespace gilmon
