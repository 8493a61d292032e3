// A wake-up that can be sent from a GIL hook: it never blocks, allocates or changes errno.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "clock.h"

namespace gilmon {

class Doorbell {
 public:
  void ring() {
    if (rung_.exchange(1) != 0) return;
    const int saved_errno = errno;
    syscall(SYS_futex, &rung_, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
    errno = saved_errno;
  }

  // For one waiter. True if the bell was rung since the last wait.
  bool wait(int64_t timeout_ns) {
    const timespec timeout{timeout_ns / kSecond, timeout_ns % kSecond};
    syscall(SYS_futex, &rung_, FUTEX_WAIT_PRIVATE, 0, &timeout, nullptr, 0);
    return rung_.exchange(0) != 0;
  }

 private:
  std::atomic<uint32_t> rung_{0};
};

}  // namespace gilmon
