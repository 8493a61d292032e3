#include "sample/loop_sampler.h"

#include <algorithm>
#include <utility>

#include "hooks/pause_log.h"

namespace gilmon {
namespace {

constexpr int64_t kFirstLook = 3 * kMillisecond;
// gilmon/blame/freezes.py weighs the samples by the same rule.
constexpr int64_t kInterval = kMillisecond;
constexpr int64_t kSamplesPerLength = 300;
constexpr int64_t kRound = 250 * kMillisecond;

bool begins_a_thread(const PythonStack& stack) {
  const std::string function = stack.frames.empty() ? "" : stack.frames.back().function;
  return function == "<module>" || function == "_bootstrap" || function == "_run_module_as_main";
}

bool is_held_up(uint32_t tid) {
  const auto is_it = [&](const auto& thread) { return thread.tid == tid; };
  const std::vector<Waiter> waiters = g_events.waiters();
  if (std::any_of(waiters.begin(), waiters.end(), is_it)) return true;
  if (!g_pauses.anyone_waits()) return false;
  const std::vector<PausedThread> paused = g_pauses.paused();
  return std::any_of(paused.begin(), paused.end(), is_it);
}

}  // namespace

int64_t LoopSampler::turn() {
  g_loops.wake_on_turn = true;
  end_turns();
  int64_t delay = kRound;
  for (LoopThread& loop : g_loops.threads) {
    if (const uint32_t tid = loop.tid) delay = std::min(delay, follow(loop, watch_of(tid)));
  }
  // A busy loop is looked at from time to time, and only an idle one wakes the sampler.
  if (delay <= kFirstLook) g_loops.wake_on_turn = false;
  if (monotonic_ns() >= next_round_ns_) catch_up();
  return delay;
}

void LoopSampler::end_turns() {
  std::vector<LongTurn> ended;
  g_loops.long_turns.drain(ended);
  for (const LongTurn& turn : ended) end(turn);
}

LoopSampler::Watch& LoopSampler::watch_of(uint32_t tid) {
  if (const auto found = watches_.find(tid); found != watches_.end()) return found->second;
  Watch& watch = watches_.emplace(tid, Watch{{records_, reader_, table_, faults_}}).first->second;
  watch.queued_ns = queued_ns(tid);
  return watch;
}

int64_t LoopSampler::follow(LoopThread& loop, Watch& watch) {
  const uint64_t turn = loop.turn;
  const uint64_t turns = loop.turns;
  const bool is_busy = std::exchange(watch.turns, turns) != turns;
  watch.sampled_state = 0;
  if (!watch.root && turn != LoopThread::kOutside) is_inside(loop, watch);
  if (turn <= LoopThread::kPolling) return is_busy ? kFirstLook : kRound;
  const int64_t now = monotonic_ns(), age_ns = now - loop.turn_began_ns;
  if (age_ns < kFirstLook) return kFirstLook - age_ns;
  if (turn != watch.turn || now >= watch.next_sample_ns) {
    watch.next_sample_ns = now + std::max(kInterval, age_ns / kSamplesPerLength);
    sample(loop, watch, turn);
  }
  if (loop.turn == turn) watch.sampled_state = loop.thread_state;
  return watch.next_sample_ns - now;
}

// Nothing if that cannot be told now.
std::optional<bool> LoopSampler::is_inside(const LoopThread& loop, Watch& watch) {
  const RawFrame base{loop.base_code, loop.base_instruction};
  const auto is_base = [&](const RawFrame& frame) {
    return base.instruction == 0 ? frame.code == base.code : frame == base;
  };
  // One read of a thread on the move can go astray.
  for (int attempt = 0; attempt < 2; ++attempt) {
    const auto frames = reader_.frames.whole_chain(loop.thread_state);
    if (!frames) return std::nullopt;
    if (std::any_of(frames->begin(), frames->end(), is_base)) {
      if (const auto outermost =
              watch.root ? std::nullopt : reader_.frames.resolve({frames->back()})) {
        watch.root = begins_a_thread(*outermost) ? frames->back().code : 0;
      }
      return true;
    }
    // A callback has switched to a greenlet, as SQLAlchemy's do, whose frames lead nowhere.
    if (watch.root.value_or(0) != 0 && !frames->empty() && frames->back().code != watch.root)
      return true;
  }
  return false;
}

void LoopSampler::sample(LoopThread& loop, Watch& watch, uint64_t turn) {
  if (turn != watch.turn) end_turns();  // The one before may have ended a moment ago.
  const uint32_t tid = loop.tid;
  const int64_t late_ns = loop.late_ns, age_ns = monotonic_ns() - loop.turn_began_ns;
  const uint64_t when = ticks();
  const std::optional<bool> inside = is_inside(loop, watch);
  if (!inside || loop.turn != turn) return;
  if (!*inside) {
    const bool was_seen = watch.turn == turn;
    if (!loop.turn.compare_exchange_strong(turn, LoopThread::kOutside)) return;
    if (was_seen && watch.seen_for_ns >= kFreezeNs) note_freeze(tid, watch, watch.seen_at);
    watch.turn = 0;
    watch.root.reset();
    watch.seen_at = when;
    return;
  }
  if (std::exchange(watch.turn, turn) != turn) {
    const int64_t before = std::exchange(watch.queued_ns, queued_ns(tid));
    watch.late_ns = std::min(late_ns, watch.queued_ns - before);
  }
  watch.seen_at = when;
  watch.seen_for_ns = age_ns;
  if (is_held_up(tid)) return;
  const Hold hold = g_events.hold();
  const uint8_t signs = hold.since != 0 && hold.tid == tid ? kInTurn : kInTurn | kReleased;
  watch.sampler.sample({tid, turn}, loop.thread_state, [&] { return loop.turn == turn; }, signs);
}

// A turn that no sample saw may be the time between two loops, and only its late start is sure.
void LoopSampler::end(const LongTurn& turn) {
  Watch& watch = watch_of(turn.tid);
  if (watch.turn == turn.began) {
    note_freeze(turn.tid, watch, turn.ended);
  } else {
    const int64_t before = std::exchange(watch.queued_ns, queued_ns(turn.tid));
    watch.late_ns = std::min(turn.late_ns, watch.queued_ns - before);
    watch.turn = turn.began;
    if (watch.late_ns >= kFreezeNs) note_freeze(turn.tid, watch, turn.began);
  }
  watch.queued_ns = queued_ns(turn.tid);
  watch.turn = 0;
}

void LoopSampler::note_freeze(uint32_t tid, const Watch& watch, uint64_t until) {
  records_.add(Note("freeze")
                   .number("tid", tid)
                   .number("began", static_cast<int64_t>(watch.turn))
                   .number("ticks", static_cast<int64_t>(until))
                   .number("late_ns", std::max<int64_t>(watch.late_ns, 0))
                   .number("run_queue_ns", std::max<int64_t>(queued_ns(tid) - watch.queued_ns, 0)));
}

void LoopSampler::note_loop(const LoopThread& loop, Watch& watch) {
  const bool runs = loop.turn != LoopThread::kOutside;
  const uint64_t turns = loop.turns;
  if (!runs && std::exchange(watch.noted_turns, turns) == turns) return;
  records_.add(Note("loop")
                   .number("tid", loop.tid)
                   .number("began", static_cast<int64_t>(loop.began))
                   .number("ticks", static_cast<int64_t>(runs ? ticks() : watch.seen_at))
                   .number("listened", static_cast<int64_t>(loop.first_listened))
                   .number("turns", static_cast<int64_t>(turns)));
}

void LoopSampler::catch_up() {
  next_round_ns_ = monotonic_ns() + kRound;
  for (LoopThread& loop : g_loops.threads) {
    const uint32_t tid = loop.tid;
    if (tid == 0) continue;
    Watch& watch = watch_of(tid);
    const bool goes_on = watch.turn > LoopThread::kPolling && watch.turn == loop.turn;
    if (goes_on && watch.seen_for_ns >= kFreezeNs) note_freeze(tid, watch, watch.seen_at);
    note_loop(loop, watch);
    if (thread_exists(tid, {})) continue;
    watches_.erase(tid);
    loop.turn = LoopThread::kOutside;
    loop.tid = 0;
  }
}

int64_t LoopSampler::queued_ns(uint32_t tid) {
  const auto times = scheduler_times(reader_.files.read(tid, "schedstat"));
  return times ? static_cast<int64_t>(times->run_queue_ns) : 0;
}

void LoopSampler::offer(const CpuSnapshot* snapshot) {
  for (auto& [tid, watch] : watches_)
    watch.sampler.offer(watch.sampled_state != 0 ? snapshot : nullptr);
}

bool LoopSampler::request_snapshot() {
  const auto found = std::find_if(watches_.begin(), watches_.end(), [](const auto& entry) {
    return entry.second.sampled_state != 0;
  });
  if (found != watches_.end()) timer_.request(found->first, found->second.sampled_state);
  return found != watches_.end();
}

void LoopSampler::renew() {
  for (auto& [tid, watch] : watches_) watch.sampler.forget();
  next_round_ns_ = 0;
}

}  // namespace gilmon
