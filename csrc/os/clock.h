// The time base of every record: raw ticks, which the reader maps to nanoseconds.
#pragma once

#include <pthread.h>
#include <time.h>

#include <cstdint>

namespace gilmon {

// The kernel's numbers. The first two advance only at its tick, by where that found the thread.
enum class CpuTime : uint32_t { kUserAndSystem = 4, kUser = 5, kExact = 6 };

// The clock of the CPU time of any thread of this process.
inline clockid_t cpu_clock_of(uint32_t tid, CpuTime kind = CpuTime::kExact) {
  return static_cast<clockid_t>(~tid << 3 | static_cast<uint32_t>(kind));
}

// No system call and no TLS: a thread's CPU clock id is its thread id, encoded.
inline uint32_t current_tid() {
  clockid_t clock = 0;
  pthread_getcpuclockid(pthread_self(), &clock);
  return static_cast<uint32_t>(~(clock >> 3));
}

constexpr int64_t kMicrosecond = 1000;
constexpr int64_t kMillisecond = 1000 * kMicrosecond;
constexpr int64_t kSecond = 1000 * kMillisecond;

extern bool g_use_cycle_counter;

inline int64_t read_clock(clockid_t clock) {
  timespec now{};
  clock_gettime(clock, &now);
  return now.tv_sec * kSecond + now.tv_nsec;
}

inline int64_t monotonic_ns() { return read_clock(CLOCK_MONOTONIC); }

inline uint64_t ticks() {
#if defined(__x86_64__)
  if (g_use_cycle_counter) return __builtin_ia32_rdtsc();
#endif
  return static_cast<uint64_t>(monotonic_ns());
}

// One instant on all three clocks. Stored in the spool as it stands.
struct ClockReading {
  uint64_t ticks;
  int64_t monotonic_ns;
  int64_t unix_ns;
};

ClockReading read_clocks();

// Converts ticks while recording, for the few consumers that cannot wait for the reader.
class TickScale {
 public:
  TickScale() : first_(read_clocks()), last_(first_) {}
  const ClockReading& update();
  int64_t duration_ns(int64_t tick_count) const {
    return static_cast<int64_t>(static_cast<double>(tick_count) * ns_per_tick_);
  }
  int64_t unix_ns(uint64_t when) const {
    return last_.unix_ns + duration_ns(static_cast<int64_t>(when - last_.ticks));
  }

 private:
  ClockReading first_;
  ClockReading last_;
  double ns_per_tick_ = 1;
};

// Picks the cycle counter only where the kernel itself trusts it across cores and sleep states.
void choose_clock();

}  // namespace gilmon
