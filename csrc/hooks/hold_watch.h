// Finds the holds that would keep any thread waiting, however busy the machine is.
//
// A probe thread keeps asking for the GIL. A hold counts from when the probe has told the holder to
// let go, so Python code never counts. Only the time for which the holder then runs or sleeps is
// added up, and not the time for which it waits for a CPU.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

namespace gilmon::hold_watch {

// It is zero while nothing is watched.
inline std::atomic<uint32_t> g_probe_tid{0};
// The hook calls this on any thread that is about to wait for the GIL.
void note_wait();

struct LongHold {
  uint32_t tid;
  int64_t proven_ns;
  // It was still going on at this Unix time.
  int64_t seen_at_ns;
};
// Call it without the GIL. It returns once `g_probe_tid` is zero, with each thread's longest hold.
std::vector<LongHold> watch();

}  // namespace gilmon::hold_watch
