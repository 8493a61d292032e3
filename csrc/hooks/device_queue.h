// What the program's own calls show of a device's queue of work. It goes into the log of blocks.
//
// One queue stands for all devices and streams. Threads that launch at the same time may lose one
// another's updates, and that only makes the evidence weaker.
#pragma once

#include "hooks/block_log.h"

namespace gilmon {

// One call that may wait for a device. Its destructor also runs if the call does not return.
class DeviceWait {
 public:
  DeviceWait();
  ~DeviceWait() { end(); }
  DeviceWait(const DeviceWait&) = delete;
  DeviceWait& operator=(const DeviceWait&) = delete;
  void end(bool is_recorded = true);

  BlockedThread thread{};
  uint64_t ended = 0;
  // It took longer than it would have if the device had had nothing to do.
  bool has_blocked = false;
};

class DeviceQueue {
 public:
  // A launch takes some microseconds. One that takes this long may have found the queue full.
  static constexpr uint64_t kSlowTicks = 1 << 16;
  static constexpr uintptr_t kAllStreams = UINTPTR_MAX;

  void reset();

  // Returns whether the launch is to be timed.
  bool launch(uint64_t now) {
    const uint32_t count = launches.load(std::memory_order_relaxed) + 1;
    launches.store(count, std::memory_order_relaxed);
    launched_at_[count % kRemembered].store(now, std::memory_order_relaxed);
    if (dry_since_.load(std::memory_order_relaxed) != 0) end_dry_spell(now);
    return count % kTimedOneIn == 0 || is_watched();
  }
  // Steps with batches of different sizes launch as often, but with other grids.
  void note_shape(uint64_t kernel, uint32_t grid) {
    const auto shape = static_cast<uint32_t>((kernel + grid) * 0x9E3779B97F4A7C15 >> 32);
    shapes_.store(shapes_.load(std::memory_order_relaxed) + shape, std::memory_order_relaxed);
  }
  // Slow launches come in runs, so for a while after each, every launch is taken for a wait.
  bool is_watched() const {
    return launches.load(std::memory_order_relaxed) - last_slow_.load(std::memory_order_relaxed) <
           kWatched;
  }
  void note_slow_launch() { last_slow_ = launches.load(); }
  void end_watched_launch(DeviceWait& wait);

  // Compiled code asks for the device before and after its Triton kernels, with the GIL held.
  void note_asking_for_the_device();
  void begin_copy(uint64_t bytes);
  void end_copy(const DeviceWait& wait);
  void note_event(uintptr_t event, uintptr_t stream);
  void note_wait_for_event(const DeviceWait& wait, uintptr_t event);
  void note_wait_for_stream(DeviceWait& wait, uintptr_t stream);
  void note_step();

  std::atomic<bool> is_hooked{false};
  std::atomic<uint32_t> launches{0};
  // The times that a thread has kept in step with the device, whether or not it had to wait.
  std::atomic<uint32_t> meetings{0};
  // So many launches had followed the last earlier event for which a thread waited.
  std::atomic<uint32_t> lead{0};
  std::atomic<uintptr_t> launch_stream{0};
  // Triton reaches the driver by no import, and may keep the GIL while it launches.
  std::atomic<bool> has_triton{false};

 private:
  // Prime, so that it keeps time with no model's layers.
  static constexpr uint32_t kTimedOneIn = 7;
  static constexpr uint32_t kWatched = 64, kSlowRun = 8, kRemembered = 1024, kEvents = 251;

  struct Event {
    std::atomic<uintptr_t> handle{0}, stream{0};
    std::atomic<uint64_t> recorded_at{0}, launched_at{0};
    std::atomic<uint32_t> tid{0}, launches{0};
  };
  // torch waits for the stream straight after a blocking copy. The two are one wait.
  struct Copy {
    std::atomic<uint64_t> began{0}, ended{0}, own_ticks{0}, launched_before{0};
    std::atomic<uint32_t> tid{0};
  };
  struct SlowLaunch {
    std::atomic<uint32_t> launches{0};
    std::atomic<uint64_t> ended{0};
  };
  void record(uint32_t code, uint32_t tid, uint64_t launched_at, uint64_t asked_at,
              uint64_t ended) const;
  uint64_t last_launch() const;
  void end_dry_spell(uint64_t now);
  void note_drained(const DeviceWait& wait, uint64_t launched_at, uint64_t asked_at);

  std::atomic<uint64_t> dry_since_{0}, perhaps_launched_at_{0};
  std::atomic<uint32_t> dry_tid_{0}, shapes_{0};
  Copy copy_;
  std::atomic<uint32_t> launches_when_drained_{0};
  std::atomic<uint32_t> last_slow_{0}, slow_count_{0};
  std::array<SlowLaunch, kSlowRun> slow_{};
  std::array<std::atomic<uint64_t>, kRemembered> launched_at_{};
  std::array<Event, kEvents> events_{};
};

extern DeviceQueue g_device;

}  // namespace gilmon
