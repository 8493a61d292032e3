// Everything that the sampler thread needs to see where another thread stands.
#pragma once

#include "cpython/python_frames.h"
#include "os/procfs.h"
#include "unwind/unwinder.h"

namespace gilmon {

class StackReader {
 public:
  explicit StackReader(const Target& target = {}) : memory(target), files(target) {}

  SafeMemory memory;
  FileReader files;
  FrameReader frames{memory};
  Unwinder unwinder{memory, files};
  ThreadStateReader states{files};

  std::optional<PythonStack> python_stack(uintptr_t thread_state) {
    const auto seen = frames.steady_frames(thread_state);
    return seen ? frames.resolve(seen->frames) : std::nullopt;
  }

  // A blocked thread's stack stands still, so it can be read with no signal. Empty if it moved.
  std::vector<NativeFrame> blocked_stack(uint32_t tid, const BlockedState& state) {
    if (state.program_counter == 0) return {};
    snapshot_.program_counter = state.program_counter;
    snapshot_.stack_pointer = state.stack_pointer;
    snapshot_.size = memory.read_some(state.stack_pointer, snapshot_.bytes, sizeof snapshot_.bytes);
    if (!(states.blocked_state(tid) == state)) return {};
    return unwinder.unwind(snapshot_);
  }

 private:
  StackSnapshot snapshot_;
};

}  // namespace gilmon
