// Tells a collection's own work from that of the finalizers that it calls.
#pragma once

#include "cpython/python_frames.h"
#include "hooks/marks.h"
#include "output/record_queue.h"

namespace gilmon {

// The collector itself runs in the frame that set it off.
inline uint8_t collection_signs(uint32_t tid, const std::vector<RawFrame>& frames) {
  if (g_marks.collector_tid != tid) return 0;
  const RawFrame trigger{g_marks.trigger_code, g_marks.trigger_instruction};
  return frames.empty() || frames.front() == trigger ? kCollecting : kCollecting | kFinalizing;
}

}  // namespace gilmon
