// Sees when each event loop polls for its events. From one poll to the next is a turn, in which the
// loop answers nobody else.
#pragma once

#include "cpython/python_frames.h"
#include "hooks/shared_ring.h"

namespace gilmon {

// A turn that lasts this long is a freeze. gilmon/model.py has the same number.
constexpr int64_t kFreezeNs = 10 * kMillisecond;

// A thread that runs a loop, or has run one. It writes these itself.
struct LoopThread {
  static constexpr uint64_t kOutside = 0, kPolling = 1;

  std::atomic<uint32_t> tid{0};
  std::atomic<uint64_t> turn{kOutside};  // One of the two above, or the ticks at which it began.
  std::atomic<int64_t> turn_began_ns{0};
  std::atomic<int64_t> late_ns{0};  // By which the poll overran its timeout.
  std::atomic<uintptr_t> thread_state{0};
  // The frame that runs the loop. No hook sees a loop end, but this frame then returns or moves on.
  // Any instruction will do if that is zero.
  std::atomic<uintptr_t> base_code{0}, base_instruction{0};
  std::atomic<int> descriptor{-1};  // That it polls.
  std::atomic<uint64_t> began{0};
  std::atomic<uint64_t> first_listened{0};
  std::atomic<uint64_t> turns{0};
};

struct LongTurn {
  uint64_t began;
  uint64_t ended;
  int64_t late_ns;
  uint32_t tid;
};

struct LoopLog {
  std::array<LoopThread, 64> threads;
  SharedRing<LongTurn, 1 << 13> long_turns;
  std::atomic<bool> recording{false};
  std::atomic<bool> wake_on_turn{false};
};
extern LoopLog g_loops;

// With the GIL held. Each takes addresses in the modules whose calls it patches. asyncio's polls
// are those that come from `run_once`, the code of that method.
void watch_asyncio(const void* in_select, const void* in_socket, const void* run_once);
void watch_uvloop(const void* in_uvloop);
void remove_loop_hooks();
void reset_loop_hooks_after_fork();
// Only while nothing records.
void forget_loops();

}  // namespace gilmon
