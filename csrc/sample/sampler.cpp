#include "sample/sampler.h"

#include <algorithm>

#include "sample/collections.h"
#include "worker.h"

namespace gilmon {
namespace {

constexpr int64_t kInterval = 300 * kMicrosecond;
constexpr int64_t kLongestInterval = 100 * kMillisecond;
// Most waits are over within one sample. Only one in so many of those is worth a timer and a look
// at the waiter.
constexpr uint32_t kBriefWaitsPerLook = 4;

}  // namespace

int64_t Sampler::turn() {
  if (!tuned_) ask_for_prompt_wakeups();
  tuned_ = true;
  if (table_.renew()) {
    last_ = {};
    blocks_.renew();
  }
  g_events.wake_on_wait = false;

  const Sighting earlier = last_;
  const bool contended = g_events.anyone_waits();
  if (contended) sample_holder();
  collect_cpu_snapshot(earlier);
  const Hold hold = g_events.hold();
  if (!contended || hold.since != contended_hold_) {
    contended_hold_ = contended ? hold.since : 0;
    contended_since_ns_ = monotonic_ns();
    holder_frames_.clear();
  }
  const int64_t contended_ns = contended_hold_ != 0 ? monotonic_ns() - contended_since_ns_ : 0;
  if (contended && hold.since != 0 && (was_contended_ || ++wakeups_ % kBriefWaitsPerLook == 0)) {
    timer_.request(hold.tid);
    sample_waiters();
  }
  const int64_t longest_pause = blocks_.turn();
  watchdog_.check(contended_ns, holder_frames_);
  if (standstill_.is_due()) standstill_.check(holder_and_waiters(holder_frames_), contended_ns);

  was_contended_ = contended;
  // A hold of a week must not fill the disk: past 90 ms, each sample stands for 1/300 of it.
  if (contended) return std::clamp(contended_ns / 300, kInterval, kLongestInterval);
  timer_.cancel();
  g_events.wake_on_wait = true;
  return g_events.anyone_waits() ? 0 : longest_pause;
}

int64_t Sampler::rest() {
  timer_.cancel();
  if (!watchdog_.is_on()) return kRestingPause;
  watchdog_.check(0, {});
  return kLongestInterval;
}

void Sampler::conclude_visit() {
  turn();
  const int64_t contended_ns = contended_hold_ != 0 ? monotonic_ns() - contended_since_ns_ : 0;
  standstill_.conclude(holder_and_waiters(holder_frames_), contended_ns);
}

void Sampler::sample_holder() {
  const Hold hold = g_events.hold();
  if (hold.since == 0) return;
  const uint64_t when = ticks();
  auto seen = reader_.frames.steady_frames(
      reader_.frames.holder_state(),
      (last_.sample.signs & kMoving) != 0 ? std::vector<RawFrame>{} : last_.frames);
  if (!seen || g_events.hold().since != hold.since) return;
  const uint8_t of_collection = collection_signs(hold.tid, seen->frames);

  // Blocked after the hold has ended means blocked without the GIL, which is no evidence.
  const std::optional<BlockedState> blocked = reader_.states.blocked_state(hold.tid);
  const bool blocked_in_hold = blocked && g_events.hold().since == hold.since;
  // It is trying to release the GIL, so its line is not to blame.
  if (blocked_in_hold && is_inside_gil(blocked->first_argument)) return;

  // Asked even if the holder has not moved: the last answer may have been for code since freed.
  const auto place = table_.place_of(seen->frames, reader_.frames);
  if (!place) return;
  Sample sample{when, hold.tid, place->stack, 0, place->instruction, kRunning};
  const bool outside_calls = blocked_in_hold && blocked->syscall < 0 && blocked->stack_pointer != 0;
  const bool faulting = !seen->has_moved && faults_.fill_the_time(hold, outside_calls);
  sample.signs = static_cast<uint8_t>((seen->has_moved ? kMoving : 0) | (faulting ? kFaulting : 0) |
                                      of_collection);
  if (!seen->has_moved) table_.note_columns(*place);
  if (!seen->has_moved && has_lost_its_core(hold.tid) && !blocked_in_hold)
    sample.signs |= kPreempted;
  if (blocked_in_hold) {
    sample.kind = kBlocked;
    const std::vector<NativeFrame> native = reader_.blocked_stack(hold.tid, *blocked);
    if (!native.empty() || blocked->syscall >= 0) {
      sample.native_stack = table_.id_of(native, blocked->syscall);
    }
  }
  records_.add(sample);
  last_ = {std::move(seen->frames), sample};
}

// Then it stands still wherever it was, and that is no sign of a long call.
bool Sampler::has_lost_its_core(uint32_t tid) {
  timespec cpu{};
  if (clock_gettime(cpu_clock_of(tid), &cpu) != 0) return false;
  const auto before = last_reading_;
  last_reading_ = {tid, monotonic_ns(), cpu.tv_sec * kSecond + cpu.tv_nsec};
  constexpr int64_t kLeastParts = 10;
  return before.tid == tid && (last_reading_.cpu_ns - before.cpu_ns) * kLeastParts <
                                  last_reading_.time_ns - before.time_ns;
}

// A snapshot is kept only if the Python sample before or after it saw the same instruction.
void Sampler::collect_cpu_snapshot(const Sighting& earlier) {
  const CpuSnapshot* snapshot = timer_.take();
  if (snapshot == nullptr) return;
  for (const Sighting* sighting : {&earlier, static_cast<const Sighting*>(&last_)}) {
    const RawFrame innermost = sighting->frames.empty() ? RawFrame{} : sighting->frames.front();
    if (sighting->sample.tid != snapshot->tid || !(innermost == snapshot->frame)) continue;
    Sample sample = sighting->sample;
    sample.ticks = snapshot->ticks;
    sample.kind = kCpuStack;
    holder_frames_ = reader_.unwinder.unwind(snapshot->stack);
    sample.native_stack = table_.id_of(
        holder_frames_, reader_.unwinder.syscall_before(snapshot->stack.program_counter));
    records_.add(sample);
    return;
  }
}

void Sampler::sample_waiters() {
  std::vector<Waiter> waiters = g_events.waiters();
  std::sort(waiters.begin(), waiters.end(),
            [](const Waiter& a, const Waiter& b) { return a.since < b.since; });
  int budget = 8;  // So that a crowd of waiters does not delay the holder's next sample.
  for (const Waiter& waiter : waiters) {
    if (waiter.since <= newest_waiter_) continue;
    if (budget-- == 0) break;
    newest_waiter_ = waiter.since;
    const auto frames = reader_.frames.raw_frames(reinterpret_cast<uintptr_t>(waiter.thread_state));
    if (!frames || !g_events.still_waits(waiter)) continue;
    if (const auto place = table_.place_of(*frames, reader_.frames)) {
      records_.add({waiter.since, waiter.tid, place->stack, 0, 0, kWaiter});
    }
  }
}

}  // namespace gilmon
