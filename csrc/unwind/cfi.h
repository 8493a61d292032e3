// Reads from .eh_frame how to get from a frame to its caller.
//
// libgcc's unwinder can only walk the calling thread and faults on a bad pointer, and libunwind
// and libdw are not on a stock system. This one reads only through SafeMemory and follows the
// three registers that a stack walk needs.
#pragma once

#include <optional>

#include "os/safe_memory.h"

namespace gilmon {

struct UnwindRule {
  uintptr_t function = 0;
  // The canonical frame address (CFA) is the stack or frame pointer plus an offset.
  enum class Base { kStackPointer, kFramePointer, kUnsupported } base = Base::kStackPointer;
  int64_t cfa_offset = 0;
  // Offsets from the CFA at which the caller's values were saved, if they were.
  std::optional<int64_t> return_address;
  std::optional<int64_t> frame_pointer;
  bool outermost = false;
  bool is_plt = false;  // A jump on the way to a function, and no frame of its own.
  int64_t lowest_saved = 0;
  uintptr_t frame_pointer_set_at = 0;
};

std::optional<UnwindRule> find_unwind_rule(SafeMemory& memory, uintptr_t eh_frame_header,
                                           uintptr_t address);

}  // namespace gilmon
