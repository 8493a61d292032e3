#include "hooks/pause_log.h"

#include <algorithm>

namespace gilmon {
namespace {

// Some 100 µs and 2 ms. Joining keeps a lock that is fought over to a few records a millisecond.
constexpr uint64_t kLongestGap = 1 << 18;
constexpr uint64_t kLongestLoose = 1 << 22;

}  // namespace

PauseLog g_pauses;

void PauseLog::reset() {
  ring_.reset();
  was_used_ = true;
}

void PauseLog::clear_after_fork() {
  recording = false;
  if (!was_used_) return;
  ring_.unlock_after_fork();
  for (Slot& slot : slots_) new (&slot) Slot;
  for (auto& owner : owners_) owner = 0;
  in_calls_ = 0;
}

// A requester that loses its core between two waits must not make one hang look like many stalls.
bool PauseLog::Episode::has_gone_quiet(uint64_t now) const {
  constexpr uint64_t kParts = 64, kMostPatience = 1 << 27;
  const uint64_t patience = awaited.kind == kAwaitsLaggards ? (left - began) / kParts : 0;
  return now >= left + std::clamp(patience, kLongestGap, kMostPatience);
}

// A long episode goes on only if it is nearly all waiting, as its time is taken to be even.
bool PauseLog::Episode::is_joined_by(const Awaited& next, uint64_t now) const {
  constexpr uint64_t kParts = 16;
  const uint64_t age = now - began;
  return awaited.kind == next.kind && !has_gone_quiet(now) &&
         (age < kLongestLoose || age - spent < age / kParts);
}

size_t PauseLog::claim(uint32_t tid) {
  for (const uint32_t wanted : {tid, 0U}) {
    for (size_t step = 0; step < kProbes; ++step) {
      const size_t index = (size_t{tid} * 7 + step) % kSlots;
      uint32_t owner = wanted;
      if (owners_[index].load(std::memory_order_relaxed) != wanted) continue;
      std::unique_lock lock(slots_[index].mutex);
      if (!owners_[index].compare_exchange_strong(owner, tid)) continue;
      lock.release();
      return index;
    }
  }
  return kNoSlot;
}

size_t PauseLog::enter(uint32_t tid, const void* thread_state, const Awaited& awaited) {
  const size_t index = claim(tid);
  if (index == kNoSlot) return kNoSlot;
  {
    const std::lock_guard lock(slots_[index].mutex, std::adopt_lock);
    Episode& episode = slots_[index].episode;
    const uint64_t now = std::max(ticks(), episode.left);
    if (episode.began != 0 && !episode.is_joined_by(awaited, now)) close(index, {});
    if (episode.began == 0) episode.began = now;
    episode.awaited = awaited;
    episode.thread_state = thread_state;
    episode.entered = now;
    episode.left = 0;
    ++in_calls_;
  }
  if (recording && g_events.wake_on_wait && g_events.wake_on_wait.exchange(false)) {
    g_events.wait_wakeup.send();
  }
  return index;
}

bool PauseLog::leave(size_t slot, const PostTable::Post& post) {
  if (slot == kNoSlot) return false;
  const std::lock_guard lock(slots_[slot].mutex);
  Episode& episode = slots_[slot].episode;
  const Awaited awaited = episode.awaited;
  if (awaited.kind != kNoPause) --in_calls_;
  episode.left = std::max(ticks(), episode.entered + 1);
  episode.spent += episode.left - episode.entered;
  if (awaited.is_spin) {
    episode.spun += episode.left - episode.entered;
    ++episode.yields;
  }
  if (!awaited.is_spin && (awaited.kind != kAwaitsLaggards || post.tid != 0)) {
    close(slot, post);
    owners_[slot] = 0;
  }
  return awaited.kind != kNoPause;
}

void PauseLog::close(size_t slot, const PostTable::Post& post) {
  Episode& episode = slots_[slot].episode;
  record({episode.left, episode.began, episode.spent, episode.spun, post.ticks_ago, owners_[slot],
          post.tid, episode.awaited.kind, 0, 0, episode.yields});
  episode = {};
}

template <typename Visit>
void PauseLog::for_each_episode(Visit visit) {
  if (!was_used_) return;
  for (size_t index = 0; index < kSlots; ++index) {
    if (owners_[index].load(std::memory_order_relaxed) == 0) continue;
    const std::lock_guard lock(slots_[index].mutex);
    if (slots_[index].episode.began != 0) visit(index, slots_[index].episode);
  }
}

void PauseLog::drain(std::vector<Pause>& out) {
  for_each_episode([&](size_t slot, const Episode& episode) {
    if (episode.left == 0 || !episode.has_gone_quiet(ticks())) return;
    close(slot, {});
    owners_[slot] = 0;
  });
  ring_.drain(out);
}

std::vector<PausedThread> PauseLog::paused() {
  std::vector<PausedThread> result;
  if (!anyone_waits()) return result;
  for_each_episode([&](size_t slot, const Episode& episode) {
    if (episode.left != 0 || episode.awaited.kind == kNoPause) return;
    result.push_back({slot, owners_[slot], episode.began, episode.thread_state, episode.awaited});
  });
  return result;
}

bool PauseLog::goes_on(const PausedThread& thread) {
  const std::lock_guard lock(slots_[thread.slot].mutex);
  const Episode& episode = slots_[thread.slot].episode;
  return episode.began == thread.since && episode.left == 0;
}

bool PauseLog::dismiss(const PausedThread& thread) {
  const std::lock_guard lock(slots_[thread.slot].mutex);
  Episode& episode = slots_[thread.slot].episode;
  if (episode.began != thread.since || episode.left != 0 || episode.awaited.is_spin) return false;
  episode.awaited.kind = kNoPause;
  --in_calls_;
  return true;
}

}  // namespace gilmon
