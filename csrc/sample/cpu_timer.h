// Snapshots the stack of a holder that is on the CPU.
//
// A signal sent directly would make the holder's system calls fail with EINTR. A timer on its CPU
// clock is delivered only as the thread returns to user space, at the kernel's tick.
#pragma once

#include <time.h>

#include "cpython/python_frames.h"
#include "unwind/unwinder.h"

namespace gilmon {

struct CpuSnapshot {
  uint64_t ticks;
  uint32_t tid;
  RawFrame frame;
  StackSnapshot stack;
};

// For the sampler thread. Only one may exist at a time.
class CpuTimer {
 public:
  // Why this method would be unsafe or useless here; null if it works.
  static const char* obstacle();
  static void install_handler();
  static void remove_handler();

  // Asks for one snapshot of the thread. Does nothing while such a request is pending.
  // Without its state, the snapshot is taken only if the thread then holds the GIL.
  void request(uint32_t tid, uintptr_t thread_state = 0);
  uint32_t pending_tid() const;
  // Null if none has come. The snapshot stays valid until the next request.
  const CpuSnapshot* take();
  void cancel();

 private:
  timer_t timer_{};
  uint32_t timer_tid_ = 0;
};

}  // namespace gilmon
