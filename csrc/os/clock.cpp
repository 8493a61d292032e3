#include "os/clock.h"

#include "os/procfs.h"

namespace gilmon {

bool g_use_cycle_counter = false;

void choose_clock() {
#if defined(__x86_64__)
  g_use_cycle_counter =
      read_file("/sys/devices/system/clocksource/clocksource0/current_clocksource") == "tsc\n";
#endif
}

ClockReading read_clocks() {
  // An interrupt between the reads would shift everything near this instant: keep the tightest.
  ClockReading best{};
  uint64_t best_width = UINT64_MAX;
  for (int attempt = 0; attempt < 4; ++attempt) {
    const uint64_t before = ticks();
    const int64_t monotonic = monotonic_ns();
    const int64_t wall = read_clock(CLOCK_REALTIME);
    const uint64_t width = ticks() - before;
    if (width < best_width) {
      best_width = width;
      best = {before + width / 2, monotonic, wall};
    }
  }
  return best;
}

const ClockReading& TickScale::update() {
  last_ = read_clocks();
  if (last_.ticks > first_.ticks) {
    ns_per_tick_ = static_cast<double>(last_.monotonic_ns - first_.monotonic_ns) /
                   static_cast<double>(last_.ticks - first_.ticks);
  }
  return last_;
}

}  // namespace gilmon
