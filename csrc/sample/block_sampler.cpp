#include "sample/block_sampler.h"

#include <algorithm>
#include <utility>

#include "cpython/free_threading.h"
#include "sample/collections.h"

namespace gilmon {
namespace {

// Means. The looks come at random, so that they cannot keep time with the steps. Each wakes a core,
// so they become rarer once there have been enough for good shares.
constexpr int64_t kFirstLookInterval = 20 * kMillisecond;
constexpr int64_t kLastLookInterval = 100 * kMillisecond;
constexpr int64_t kEnoughLooks = 500;
// Blocks that are over before they can be read would otherwise wake the sampler without end.
constexpr int64_t kNamingInterval = 2 * kMillisecond;
constexpr int64_t kRound = 100 * kMillisecond;
constexpr uint32_t kRoundsOfTrust = 10;
constexpr size_t kMostWakers = 256;

bool is_in_a_slow_step() {
  const int64_t usual_ns = g_marks.usual_step_ns;
  return usual_ns != 0 && monotonic_ns() - g_marks.last_step_ns > usual_ns + usual_ns / 2;
}

}  // namespace

int64_t BlockSampler::turn() {
  const int64_t now = monotonic_ns();
  if (now >= next_naming_ns_ && g_blocks.wants_stacks) {
    name_stacks();
    next_naming_ns_ = now + kNamingInterval;
  }
  if (now >= next_look_ns_) {
    look_at_trainer();
    gil_is_disabled() ? look_at_imports() : look_at_holder();
    look_at_collection();
    look_at_wakers();
    look_at_awaited();
    const int64_t since_ns = is_in_a_slow_step() ? g_marks.last_step_ns.load() : began_ns_;
    const int64_t interval =
        std::clamp((now - since_ns) / kEnoughLooks, kFirstLookInterval, kLastLookInterval);
    next_look_ns_ = now + interval / 2 + static_cast<int64_t>(chance_()) % interval;
  }
  if (now >= next_round_ns_) {
    note_open_blocks(std::exchange(round_began_, ticks()));
    if (++rounds_ % kRoundsOfTrust == 0) g_blocks.doubt_stacks();
    next_round_ns_ = now + kRound;
  }
  if (now < next_naming_ns_) return std::min(next_naming_ns_, next_look_ns_) - now;
  g_blocks.wake_for_stacks = true;
  return g_blocks.wants_stacks ? 0 : next_look_ns_ - now;
}

void BlockSampler::renew() {
  g_blocks.forget_stacks();
  noted_until_ = 0;
  began_ns_ = monotonic_ns();
}

uint32_t BlockSampler::stack_of(const void* thread_state) {
  const auto frames = reader_.frames.raw_frames(reinterpret_cast<uintptr_t>(thread_state));
  const auto place = frames ? table_.place_of(*frames, reader_.frames) : std::nullopt;
  return place ? place->stack : 0;
}

void BlockSampler::name_stacks() {
  g_blocks.wants_stacks = false;
  for (const BlockedThread& thread : g_blocks.blocked()) {
    if (thread.stack != 0 || thread.fingerprint == 0) continue;
    uint32_t stack = g_blocks.fresh_stack(thread.fingerprint);
    if (stack == 0) stack = stack_of(thread.thread_state);
    if (stack != 0 && g_blocks.still_blocked(thread)) g_blocks.name_stack(thread, stack);
  }
}

void BlockSampler::note_open_blocks(uint64_t began_by) {
  if (g_blocks.wants_stacks) name_stacks();
  const std::vector<BlockedThread> blocked = g_blocks.blocked();
  std::set<uint32_t> paused;
  for (const PausedThread& thread : g_pauses.paused()) paused.insert(thread.tid);
  for (const BlockedThread& thread : blocked) {
    if (thread.since <= noted_until_ || thread.since > began_by) continue;
    if (paused.count(thread.tid) != 0 || !g_blocks.still_blocked(thread)) continue;
    const uint32_t code = thread.semaphore != nullptr ? kStillBlocked : kStillOnDevice;
    g_blocks.record({thread.since, thread.since, thread.tid, code, thread.stack, 0});
  }
  noted_until_ = std::max(noted_until_, began_by);
}

// No hook sees a sleep, a read or a C++ condition variable.
void BlockSampler::look_at_trainer() {
  const uint64_t now = ticks(), previous = std::exchange(looked_at_, now);
  const uint32_t tid = g_marks.trainer_tid;
  const auto holds = [&] {
    const Hold hold = g_events.hold();
    return hold.since != 0 && hold.tid == tid;
  };
  const auto is_accounted_for = [&] {
    const std::vector<Waiter> waiters = g_events.waiters();
    const auto is_trainer = [&](const Waiter& waiter) { return waiter.tid == tid; };
    return g_blocks.is_blocked(tid) || std::any_of(waiters.begin(), waiters.end(), is_trainer);
  };
  if (!g_blocks.recording || is_accounted_for()) return;
  const std::optional<BlockedState> state =
      holds() ? std::nullopt : reader_.states.blocked_state(tid);
  if (state && !is_inside_gil(state->first_argument)) {
    const uint32_t stack = stack_of(g_marks.trainer_state);
    if (!holds() && !is_accounted_for())
      g_blocks.record({now, previous, tid, kSeenAsleep, stack, 0});
  } else if (!state && is_in_a_slow_step() && !g_marks.in_own_work()) {
    const auto seen = reader_.frames.steady_frames(address_of(g_marks.trainer_state));
    const auto place = seen ? table_.place_of(seen->frames, reader_.frames) : std::nullopt;
    if (place) g_blocks.record({now, previous, tid, kSeenRunning, place->stack, 0});
  }
}

// What a pool does with the GIL is of interest before its threads have begun to fight for it. So
// are the trainer's imports, until it steps.
void BlockSampler::look_at_holder() {
  const Hold hold = g_events.hold();
  const bool trains = g_marks.last_step_ns != 0 && hold.tid == g_marks.trainer_tid;
  if (hold.since == 0 || trains || g_events.anyone_waits()) return;
  const uint64_t when = ticks();
  const auto seen = reader_.frames.steady_frames(reader_.frames.holder_state());
  const auto place = seen ? table_.place_of(seen->frames, reader_.frames) : std::nullopt;
  if (place && g_events.hold().since == hold.since) {
    const uint8_t signs = collection_signs(hold.tid, seen->frames);
    records_.add({when, hold.tid, place->stack, 0, 0, kUncontended, signs});
  }
}

void BlockSampler::look_at_imports() {
  const uint32_t tid = g_marks.trainer_tid;
  if (g_marks.last_step_ns != 0 || g_blocks.is_blocked(tid)) return;
  const auto seen = reader_.frames.steady_frames(address_of(g_marks.trainer_state));
  const auto place = seen ? table_.place_of(seen->frames, reader_.frames) : std::nullopt;
  if (place) records_.add({ticks(), tid, place->stack, 0, 0, kUncontended});
}

// The trainer's own keep nobody waiting, and a finalizer may even release the GIL.
void BlockSampler::look_at_collection() {
  const uint32_t tid = g_marks.trainer_tid;
  if (g_marks.last_step_ns == 0 || g_marks.collector_tid != tid) return;
  const auto seen =
      reader_.frames.steady_frames(reinterpret_cast<uintptr_t>(g_marks.trainer_state.load()));
  const uint8_t signs = seen ? collection_signs(tid, seen->frames) : 0;
  const auto place = seen ? table_.place_of(seen->frames, reader_.frames) : std::nullopt;
  if (place && signs != 0) records_.add({ticks(), tid, place->stack, 0, 0, kUncontended, signs});
}

// A thread that is never blocked on a lock seems to be always busy, unless it is seen to listen.
void BlockSampler::look_at_wakers() {
  for (auto& waker : g_blocks.wakers) {
    const uint32_t tid = waker.exchange(0, std::memory_order_relaxed);
    if (tid == 0 || tid == g_marks.trainer_tid) continue;
    const auto state = g_blocks.is_blocked(tid) ? std::nullopt : reader_.states.blocked_state(tid);
    const bool listens = state && waits_for_a_peer(*state) &&
                         !is_inside_gil(state->first_argument) && !g_blocks.is_blocked(tid);
    records_.add({ticks(), tid, 0, 0, 0, listens ? kListening : kNotListening});
    if (wakers_.size() < kMostWakers) wakers_.try_emplace(tid, 0);
  }
}

// Without this, work that releases the GIL would show only as a wait for the thread that does it.
void BlockSampler::look_at_awaited() {
  if (wakers_.empty() || !g_blocks.is_blocked(g_marks.trainer_tid)) return;
  std::set<uint32_t> idle;
  for (const BlockedThread& thread : g_blocks.blocked()) idle.insert(thread.tid);
  std::vector<uint32_t> busy;
  for (const auto& waker : wakers_) {
    if (idle.count(waker.first) == 0) busy.push_back(waker.first);
  }
  if (busy.empty()) return;
  const uint32_t tid = busy[chance_() % busy.size()];
  uintptr_t& state = wakers_[tid];
  const auto known = state != 0 ? reader_.frames.thread(state) : std::nullopt;
  if (!known || known->tid != tid) {
    state = 0;
    for (const PythonThread& thread : reader_.frames.threads()) {
      if (thread.tid == tid) state = thread.state;
    }
    if (state == 0) return static_cast<void>(wakers_.erase(tid));
  }
  const Hold hold = g_events.hold();
  const auto asleep = reader_.states.blocked_state(tid);
  if (asleep && is_inside_gil(asleep->first_argument)) return;
  const auto seen = reader_.frames.steady_frames(state);
  const auto place = seen ? table_.place_of(seen->frames, reader_.frames) : std::nullopt;
  if (!place || g_blocks.is_blocked(tid)) return;
  const bool holds = (hold.since != 0 && hold.tid == tid) || seen->has_moved;
  const SampleKind kind = asleep ? kAwaitedAsleep : holds ? kAwaitedHolding : kAwaitedRunning;
  records_.add({ticks(), tid, place->stack, 0, 0, kind});
}

}  // namespace gilmon
