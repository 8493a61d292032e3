#include "sample/culprit_sampler.h"

#include <utility>

#include "sample/collections.h"

namespace gilmon {

void CulpritSampler::sample(const Hold& hold, uintptr_t thread_state,
                            const std::function<bool()>& goes_on, uint8_t signs) {
  const uint64_t when = ticks();
  auto seen = reader_.frames.steady_frames(
      thread_state, (last_.sample.signs & kMoving) != 0 ? std::vector<RawFrame>{} : last_.frames);
  if (!seen || !goes_on()) return;
  const uint8_t of_collection = collection_signs(hold.tid, seen->frames);

  // Blocked after the hold has ended means blocked without the GIL, which is no evidence.
  const std::optional<BlockedState> blocked = reader_.states.blocked_state(hold.tid);
  const bool blocked_in_hold = blocked && goes_on();
  // It is trying to release the GIL, so its line is not to blame.
  if (blocked_in_hold && is_inside_gil(blocked->first_argument)) return;

  // Asked even if the holder has not moved: the last answer may have been for code since freed.
  const auto place = table_.place_of(seen->frames, reader_.frames);
  if (!place) return;
  Sample sample{when, hold.tid, place->stack, 0, place->instruction, kRunning};
  const bool outside_calls = blocked_in_hold && blocked->syscall < 0 && blocked->stack_pointer != 0;
  const bool faulting = !seen->has_moved && faults_.fill_the_time(hold, outside_calls);
  sample.signs = static_cast<uint8_t>((seen->has_moved ? kMoving : 0) | (faulting ? kFaulting : 0) |
                                      of_collection | signs);
  if (!seen->has_moved) table_.note_columns(*place);
  if (!seen->has_moved && has_lost_its_core(hold.tid) && !blocked_in_hold)
    sample.signs |= kPreempted;
  std::vector<NativeFrame> native;
  if (blocked_in_hold) {
    sample.kind = kBlocked;
    native = reader_.blocked_stack(hold.tid, *blocked);
    if (!native.empty() || blocked->syscall >= 0) {
      sample.native_stack = table_.id_of(native, blocked->syscall);
    }
  }
  record(sample, seen->frames, native, blocked_in_hold ? blocked->syscall : -1, place->columns);
  const uint32_t stay = count_stay(hold, sample.python_stack);
  earlier_ = std::exchange(last_, {std::move(seen->frames), sample, hold.since, stay});
}

// Old counts fade, so that a line which begins to behave otherwise is soon watched closely again.
uint32_t CulpritSampler::count_stay(const Hold& hold, uint32_t stack) {
  constexpr uint32_t kRemembered = 256;
  if (hold.since == last_.hold && stack != last_.sample.python_stack) {
    ++stays_[last_.sample.python_stack].moves;
  }
  Stays& stays = stays_[stack];
  if (++stays.samples == kRemembered) stays = {stays.samples / 2, stays.moves / 2};
  return stays.samples / (stays.moves + 1);
}

void CulpritSampler::record(const Sample& sample, const std::vector<RawFrame>& frames,
                            const std::vector<NativeFrame>& native, long syscall,
                            const std::optional<Columns>& columns) {
  records_.add(sample);
  if (!is_tallied || !records_.wants_sightings) return;
  if (auto stack = table_.text_of(sample.python_stack, frames, reader_.frames)) {
    records_.add_sighting({sample, std::move(stack), native, syscall, columns});
  }
}

// Then it stands still wherever it was, and that is no sign of a long call.
bool CulpritSampler::has_lost_its_core(uint32_t tid) {
  timespec cpu{};
  if (clock_gettime(cpu_clock_of(tid), &cpu) != 0) return false;
  const auto before = last_reading_;
  last_reading_ = {tid, monotonic_ns(), cpu.tv_sec * kSecond + cpu.tv_nsec};
  constexpr int64_t kLeastParts = 10;
  return before.tid == tid && (last_reading_.cpu_ns - before.cpu_ns) * kLeastParts <
                                  last_reading_.time_ns - before.time_ns;
}

// A snapshot is kept only if the Python sample before or after it saw the same instruction.
void CulpritSampler::offer(const CpuSnapshot* snapshot) {
  const Seen earlier = std::exchange(earlier_, {});
  if (snapshot == nullptr) return;
  for (const Seen* sighting : {&earlier, static_cast<const Seen*>(&last_)}) {
    const RawFrame innermost = sighting->frames.empty() ? RawFrame{} : sighting->frames.front();
    if (sighting->sample.tid != snapshot->tid || !(innermost == snapshot->frame)) continue;
    Sample sample = sighting->sample;
    sample.ticks = snapshot->ticks;
    sample.kind = kCpuStack;
    native_frames = reader_.unwinder.unwind(snapshot->stack);
    const long syscall = reader_.unwinder.syscall_before(snapshot->stack.program_counter);
    sample.native_stack = table_.id_of(native_frames, syscall);
    record(sample, sighting->frames, native_frames, syscall, std::nullopt);
    return;
  }
}

}  // namespace gilmon
