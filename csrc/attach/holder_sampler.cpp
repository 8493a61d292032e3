#include "attach/holder_sampler.h"

#include <utility>

namespace gilmon {

void HolderSampler::follow_collector(uint32_t holder, uint64_t since) {
  const std::optional<uint32_t> generation = collected_generation(reader_.memory);
  if (generation == generation_) return;
  if (generation_ && collector_ != 0) {
    marks.push_back({since, collector_ << 8 | kSpanEnd, *generation_});
  }
  // Later on a finalizer may let another thread have the GIL, and that one is not collecting.
  if (!generation || !generation_) collector_ = generation ? holder : 0;
  generation_ = generation;
  trigger_depth_ = SIZE_MAX;
  if (generation && collector_ != 0) {
    marks.push_back({since, collector_ << 8 | kSpanBegin, *generation});
  }
}

uint8_t HolderSampler::signs_of(uint32_t holder, const SteadyFrames& seen, bool is_blocked) {
  uint8_t signs = seen.has_moved ? kMoving : 0;
  if (holder == collector_) {
    trigger_depth_ = std::min(trigger_depth_, seen.frames.size());
    const bool runs_python = seen.has_moved || seen.frames.size() > trigger_depth_;
    signs |= runs_python ? kCollecting | kFinalizing : kCollecting;
  }
  if (!seen.has_moved && !is_blocked) {
    // Another process's CPU time goes up only at the kernel's tick. Until it has, a thread that
    // stands still may just have lost its core.
    const auto times = scheduler_times(schedules_.read(holder, "schedstat"));
    if (times && std::exchange(cpu_ns_, times->cpu_ns) == times->cpu_ns) signs |= kPreempted;
  }
  return signs;
}

bool HolderSampler::hold_goes_on(const GilState& gil) {
  const std::optional<GilState> now = read_gil(reader_.memory);
  return now && now->is_locked && now->switches == gil.switches;
}

std::optional<SteadyFrames> HolderSampler::catch_frames(const GilState& gil) {
  auto seen = reader_.frames.steady_frames(gil.last_holder, still_frames_);
  if (!seen || !hold_goes_on(gil)) return std::nullopt;
  still_frames_ = seen->has_moved ? std::vector<RawFrame>{} : seen->frames;
  return seen;
}

void HolderSampler::sample(const GilState& gil, const SteadyFrames& seen, uint32_t holder,
                           uint64_t when, bool is_contended) {
  std::optional<BlockedState> blocked;
  if (is_contended && !seen.has_moved) blocked = reader_.states.blocked_state(holder);
  // Blocked after the hold has ended means blocked without the GIL, which is no evidence.
  if (blocked && !hold_goes_on(gil)) blocked.reset();
  // It is trying to release the GIL, so its line is not to blame.
  if (blocked && is_inside_gil(blocked->first_argument, reader_.memory.target)) return;
  const auto place = table_.place_of(seen.frames, reader_.frames);
  if (!place) return;

  Sample sample{when, holder, place->stack, 0, place->instruction, kUncontended};
  if (is_contended) {
    sample.kind = blocked ? kBlocked : kRunning;
    sample.signs = signs_of(holder, seen, blocked.has_value());
    if (!seen.has_moved) table_.note_columns(*place);
  }
  if (blocked) {
    const std::vector<NativeFrame> native = reader_.blocked_stack(holder, *blocked);
    if (!native.empty() || blocked->syscall >= 0) {
      sample.native_stack = table_.id_of(native, blocked->syscall);
    }
  }
  records_.add(sample);
}

}  // namespace gilmon
