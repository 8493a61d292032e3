#include "hooks/parking.h"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>
#include <climits>

#include "hooks/gil_hooks.h"
#include "hooks/got.h"
#include "hooks/marks.h"

namespace gilmon::parking {
namespace {

// Where a thread has never been seen to block before, it may be at a suspect's lock. If that still
// lasts after some tens of milliseconds in which the suspects ran, it is at something else.
constexpr uint64_t kDoubtedTicks = 1 << 28;

class Tids {
 public:
  void assign(const std::vector<uint32_t>& tids) {
    count_ = 0;
    const size_t count = std::min(tids.size(), tids_.size());
    for (size_t i = 0; i < count; ++i) tids_[i] = tids[i];
    count_ = count;
  }
  bool has(uint32_t tid) const {
    return std::find(tids_.begin(), tids_.begin() + count_, tid) != tids_.begin() + count_;
  }

 private:
  std::array<std::atomic<uint32_t>, 256> tids_{};
  std::atomic<size_t> count_{0};
};

// A line at which threads block, and some of those that have ended such a block.
struct Place {
  std::atomic<uint32_t> fingerprint{0};
  std::array<std::atomic<uint32_t>, 7> wakers{};
};
std::array<Place, 1021> g_places;
std::array<std::atomic<uint32_t>, 1021> g_rests{};

Tids g_suspects, g_idle;
std::atomic<uint64_t> g_held_since{0};
std::atomic<int64_t> g_deadline_ns{0};
std::atomic<bool> g_is_holding{false};
std::atomic<uint32_t> g_ran_for{0};
// Parked threads sleep on this word.
std::atomic<uint32_t> g_changes{0};

void wake_the_parked() {
  const int saved_errno = errno;
  ++g_changes;
  syscall(SYS_futex, &g_changes, FUTEX_WAKE_PRIVATE, INT_MAX);
  errno = saved_errno;
}

// Returns a thread that may be waiting for a suspect, directly or through idle ones, or zero.
uint32_t needy_thread() {
  std::vector<BlockedThread> blocked = g_blocks.blocked();
  std::vector<uint32_t> behind;
  const auto is_held_up = [&](uint32_t tid) {
    return tid != 0 && (g_suspects.has(tid) || std::count(behind.begin(), behind.end(), tid) != 0);
  };
  for (size_t known = SIZE_MAX; known != behind.size();) {
    known = behind.size();
    for (const BlockedThread& thread : blocked) {
      if (thread.semaphore == nullptr || is_held_up(thread.tid)) continue;
      const Place& place = g_places[thread.fingerprint % g_places.size()];
      const bool is_new = thread.since > g_held_since;
      if (thread.fingerprint == 0 || place.fingerprint != thread.fingerprint) {
        const bool trains = thread.tid == g_marks.trainer_tid;
        if (trains || (is_new && ticks() - thread.since < kDoubtedTicks)) return thread.tid;
      } else if (std::any_of(place.wakers.begin(), place.wakers.end(), is_held_up)) {
        if (is_new || !g_idle.has(thread.tid)) return thread.tid;
        behind.push_back(thread.tid);
      }
    }
  }
  return 0;
}

void park() {
  while (g_is_holding) {
    const uint32_t changes = g_changes;
    const int64_t left_ns = g_deadline_ns - monotonic_ns();
    if (const uint32_t reason = left_ns > 0 ? needy_thread() : kDeadline) {
      g_ran_for = reason;
      return;
    }
    const timespec timeout{left_ns / kSecond, left_ns % kSecond};
    syscall(SYS_futex, &g_changes, FUTEX_WAIT_PRIVATE, changes, &timeout);
  }
}

std::atomic<void*> g_next_lock{nullptr};

int on_lock(pthread_mutex_t* mutex) {
  const auto lock = reinterpret_cast<int (*)(pthread_mutex_t*)>(g_next_lock.load());
  if (g_is_holding && mutex == gil_mutex() && g_suspects.has(current_tid())) {
    // The holder takes the same mutex to release the GIL. Only it can change whether it holds.
    const Hold hold = g_events.hold();
    if (g_blocks.recording && (hold.since == 0 || hold.tid != current_tid())) {
      const int saved_errno = errno;
      park();
      errno = saved_errno;
    }
  }
  return lock(mutex);
}

ImportPatch g_lock_patch("pthread_mutex_lock", reinterpret_cast<void*>(on_lock),
                         reinterpret_cast<void*>(pthread_mutex_lock), &g_next_lock);

}  // namespace

uint32_t rests_of(uint32_t tid) { return g_rests[tid % g_rests.size()]; }

void note_block_began(uint32_t tid) {
  ++g_rests[tid % g_rests.size()];
  if (g_is_holding) wake_the_parked();
}

void note_block_ended(uint32_t fingerprint, uint32_t waker) {
  Place& place = g_places[fingerprint % g_places.size()];
  if (place.fingerprint.exchange(fingerprint) != fingerprint) {
    for (auto& known : place.wakers) known = 0;
  }
  if (waker != 0) place.wakers[waker % place.wakers.size()] = waker;
}

void start(const void* address_in_interpreter) {
  g_lock_patch.install(address_in_interpreter);
  for (Place& place : g_places) place.fingerprint = 0;
  g_is_on = true;
}

void stop() {
  g_is_on = false;
  renew(0);
  g_lock_patch.remove();
}

void hold(const std::vector<uint32_t>& suspects, const std::vector<uint32_t>& idle) {
  g_suspects.assign(suspects);
  g_idle.assign(idle);
  g_held_since = ticks();
}

uint32_t renew(int64_t nanoseconds) {
  g_deadline_ns = monotonic_ns() + nanoseconds;
  if (g_is_holding.exchange(nanoseconds != 0) && nanoseconds == 0) wake_the_parked();
  return g_ran_for.exchange(0);
}

void let_go() {
  g_deadline_ns = 0;
  if (g_is_holding) wake_the_parked();
}

}  // namespace gilmon::parking
