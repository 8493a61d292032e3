#include "sample/pause_culprits.h"

namespace gilmon {

void PauseCulprits::look(const std::vector<PausedThread>& paused) {
  paused_.clear();
  for (const PausedThread& thread : paused) paused_.emplace(thread.tid, thread);
  threads_.clear();
  for (const PythonThread& thread : reader_.frames.threads()) {
    if (thread.tid != 0) threads_[thread.tid] = status_of(reader_.memory, thread);
  }
  find_requester_and_laggards();
  find_owners();
}

// Once the world has stopped, the requester is the one thread that is not suspended.
void PauseCulprits::find_requester_and_laggards() {
  requester_ = 0;
  laggards_.clear();
  for (const auto& [tid, thread] : paused_) {
    if (thread.awaited.kind == kAwaitsLaggards) requester_ = tid;
  }
  std::vector<uint32_t> running;
  for (const auto& [tid, status] : threads_) {
    if (!status.is_suspended) running.push_back(tid);
    if (requester_ != 0 && tid != requester_ && status.is_attached) laggards_.push_back(tid);
  }
  if (requester_ == 0 && running.size() == 1 && threads_.size() > 1) requester_ = running.front();
}

uint32_t PauseCulprits::owner_among(const HeldLocks& held, const PausedThread& thread) {
  const Awaited& awaited = thread.awaited;
  for (const uintptr_t address :
       awaited.is_spin ? words_of_spin(reader_.memory, awaited) : std::vector{awaited.address}) {
    constexpr uintptr_t kLowestAddress = 4096;
    const auto found = held.find(address);
    if (address >= kLowestAddress && found != held.end() && found->second != thread.tid) {
      return found->second;
    }
  }
  return 0;
}

void PauseCulprits::find_owners() {
  HeldLocks in_sections;
  for (const auto& [tid, status] : threads_) {
    for (const uintptr_t lock : status.locks) in_sections[lock] = tid;
  }
  owners_.clear();
  has_just_searched_ = false;
  for (const auto& [tid, thread] : paused_) {
    if (thread.awaited.kind != kAwaitsLock) continue;
    uint32_t owner = owner_among(in_sections, thread);
    // The search reads every frame of every thread, so it gets only a part of the time.
    if (const int64_t now = monotonic_ns(); owner == 0 && now >= next_search_ns_) {
      constexpr int64_t kParts = 8;
      searched_at_ = ticks();
      python_locks_ = find_held_locks(reader_.frames);
      next_search_ns_ = now + kParts * (monotonic_ns() - now);
      has_just_searched_ = true;
    }
    if (owner == 0 && searched_at_ > thread.since) owner = owner_among(python_locks_, thread);
    if (owner != 0) owners_[tid] = owner;
  }
}

PauseCulprits::Verdict PauseCulprits::verdict(const PausedThread& thread) const {
  if (thread.awaited.kind == kStopped) return {kStopped, requester_};
  if (thread.awaited.kind == kAwaitsLaggards) {
    return {kAwaitsLaggards, laggards_.empty() ? 0 : laggards_.front()};
  }
  // An owner that is paused itself only passes the wait on.
  uint32_t last = thread.tid;
  for (size_t hops = 0; hops < owners_.size() && owners_.count(last) != 0; ++hops) {
    if (owners_.at(last) == thread.tid) break;
    last = owners_.at(last);
  }
  const auto paused = paused_.find(last);
  const auto status = threads_.find(last);
  // So does one that waits for its own turn to stop the world, on a lock that has no known owner.
  if (paused != paused_.end() && status != threads_.end() && requester_ != 0 &&
      (status->second.is_suspended || last == requester_)) {
    return {kStopped, requester_};
  }
  if (last != thread.tid) return {kAwaitsLock, last};
  return {kAwaitsLock, 0, has_just_searched_};
}

}  // namespace gilmon
