#include "hooks/device_queue.h"

#include "hooks/lock_hooks.h"

namespace gilmon {
namespace {

// CUDA's queue has about 1,024 places, and launches that we do not see take some of them.
constexpr uint32_t kSurelyQueued = 512, kSurelyQueuedBesideTriton = 64;
// A run of slow launches has at most this many launches in it.
constexpr uint32_t kLongestRun = 128;

// A wait for a device that has nothing to do is over well within this.
constexpr uint64_t kBlockedTicks = 1 << 18;
// A briefer copy is no work to speak of. A longer one moves a gigabyte in a second at the least.
constexpr uint64_t kBriefCopyBytes = 64 << 10, kMostTicksForAByte = 3;

}  // namespace

DeviceQueue g_device;

DeviceWait::DeviceWait() {
  thread.tid = current_tid();
  thread.since = ticks();
  fingerprint_own_frames(thread);
  thread.slot = g_blocks.enter(thread);
}

void DeviceWait::end(bool is_recorded) {
  if (ended != 0) return;
  ended = std::max(ticks(), thread.since);
  has_blocked = ended - thread.since >= kBlockedTicks;
  const uint32_t stack = g_blocks.leave(thread.slot, thread.fingerprint);
  if (is_recorded && ended - thread.since >= DeviceQueue::kSlowTicks) {
    g_blocks.record({ended, thread.since, thread.tid, kOnDevice, stack, 0});
  }
}

// The work that the wait was for had been asked for by `asked_at`. No launch was seen between
// `launched_at` and then.
void DeviceQueue::record(uint32_t code, uint32_t tid, uint64_t launched_at, uint64_t asked_at,
                         uint64_t ended) const {
  const auto lag = static_cast<uint32_t>(std::min<uint64_t>(ended - asked_at, UINT32_MAX));
  g_blocks.record({ended, launched_at, tid, code, launches + shapes_, lag});
}

void DeviceQueue::reset() {
  launches = launches_when_drained_ = 0;
  for (SlowLaunch& slow : slow_) slow.launches = 0;
  last_slow_ = -kWatched;
  dry_since_ = perhaps_launched_at_ = 0;
  for (auto& launched_at : launched_at_) launched_at = 0;
  for (Event& event : events_) event.handle = 0;
}

uint64_t DeviceQueue::last_launch() const {
  return std::max(launched_at_[launches % kRemembered].load(), perhaps_launched_at_.load());
}

void DeviceQueue::note_asking_for_the_device() {
  const Hold hold = g_events.hold();
  if (hold.since == 0 || hold.tid != current_tid()) return;
  perhaps_launched_at_.store(ticks(), std::memory_order_relaxed);
  if (dry_since_.load(std::memory_order_relaxed) != 0) end_dry_spell(perhaps_launched_at_);
}

void DeviceQueue::end_dry_spell(uint64_t now) {
  const int saved_errno = errno;
  const uint64_t since = dry_since_.exchange(0);
  if (since != 0 && since < now) g_blocks.record({now, since, dry_tid_, kDeviceDry, 0, 0});
  errno = saved_errno;
}

// A launch is also slow if it loads a kernel, loses its core or wakes an idle GPU. So only one that
// more slow ones follow has found the queue full. The last of a run may come after a stall in which
// the GPU ran dry, and proves nothing.
void DeviceQueue::end_watched_launch(DeviceWait& wait) {
  const uint64_t now = ticks();
  if (now - wait.thread.since < kSlowTicks) return wait.end(false);
  note_slow_launch();
  SlowLaunch& first = slow_[slow_count_++ % slow_.size()];
  const uint32_t count = launches, then = first.launches.exchange(count);
  const uint64_t ended = first.ended.exchange(now);
  const uint32_t queued = has_triton ? kSurelyQueuedBesideTriton : kSurelyQueued;
  const bool was_full =
      count - then <= kLongestRun && count - launches_when_drained_ > queued + count - then;
  wait.end(was_full);
  if (!was_full) return;
  ++meetings;
  const uint64_t oldest = launched_at_[(then - queued) % kRemembered];
  if (oldest < ended) record(kDeviceBusy, wait.thread.tid, oldest, oldest, ended);
}

void DeviceQueue::begin_copy(uint64_t bytes) {
  copy_.tid = 0;
  copy_.launched_before = last_launch();
  copy_.own_ticks = bytes * kMostTicksForAByte;
  if (bytes > kBriefCopyBytes) launch(ticks());
}

void DeviceQueue::end_copy(const DeviceWait& wait) {
  copy_.began = wait.thread.since;
  copy_.ended = wait.ended;
  copy_.tid = wait.thread.tid;
}

void DeviceQueue::note_event(uintptr_t handle, uintptr_t stream) {
  Event& event = events_[handle % kEvents];
  const uint64_t now = ticks();
  event.handle = 0;
  event.stream = stream;
  event.recorded_at = now;
  event.launched_at = last_launch();
  event.launches = launches.load();
  event.tid = current_tid();
  event.handle = handle;
}

void DeviceQueue::note_wait_for_event(const DeviceWait& wait, uintptr_t handle) {
  const Event& event = events_[handle % kEvents];
  const uint64_t recorded_at = event.recorded_at;
  // Another thread's GIL events do not show what the recording thread may have launched.
  const uint64_t launched_at =
      event.tid == wait.thread.tid ? event.launched_at.load() : recorded_at;
  const bool is_last = event.stream == launch_stream && last_launch() <= recorded_at;
  if (event.handle != handle || recorded_at > wait.ended) return;
  if (is_last) return note_drained(wait, launched_at, recorded_at);
  if (wait.has_blocked) record(kDeviceBusy, wait.thread.tid, launched_at, recorded_at, wait.ended);
  if (event.stream != launch_stream) return;
  // Until such a wait blocks, the thread may still be gaining on the GPU.
  lead = launches - event.launches;
  meetings += wait.has_blocked;
}

void DeviceQueue::note_wait_for_stream(DeviceWait& wait, uintptr_t stream) {
  uint64_t launched_at = last_launch(), asked_at = wait.thread.since;
  const bool follows_copy = copy_.tid.exchange(0) == wait.thread.tid &&
                            asked_at < copy_.ended + kSlowTicks && launched_at <= copy_.began;
  if (follows_copy) {
    // Only the time that the copy cannot have needed shows that there was work before it.
    launched_at = copy_.launched_before;
    asked_at = copy_.began;
    wait.has_blocked = wait.ended - asked_at >= kBlockedTicks + copy_.own_ticks;
  }
  if (stream == kAllStreams || stream == launch_stream) {
    note_drained(wait, launched_at, asked_at);
  } else if (wait.has_blocked) {
    record(kDeviceBusy, wait.thread.tid, launched_at, asked_at, wait.ended);
  }
}

void DeviceQueue::note_drained(const DeviceWait& wait, uint64_t launched_at, uint64_t asked_at) {
  // Another thread has launched more meanwhile.
  if (last_launch() > wait.thread.since) return;
  ++meetings;
  record(kDeviceDrained, wait.thread.tid, wait.has_blocked ? launched_at : wait.ended, asked_at,
         wait.ended);
  launches_when_drained_ = launches.load();
  const bool stays_dry = dry_since_ != 0 && dry_tid_ == wait.thread.tid && !wait.has_blocked;
  if (stays_dry) return;
  dry_tid_ = wait.thread.tid;
  dry_since_ = wait.ended;
}

void DeviceQueue::note_step() {
  if (!is_hooked) return;
  const uint64_t now = ticks();
  g_blocks.record(
      {now, std::min(last_launch(), now), current_tid(), kLaunchCount, launches + shapes_, 0});
}

}  // namespace gilmon
