// A wake-up that can be sent from a GIL hook: it never blocks, allocates or changes errno.
#pragma once

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>

#include "os/clock.h"

namespace gilmon {

class Wakeup {
 public:
  void send() {
    if (sent_.exchange(1) != 0) return;
    const int saved_errno = errno;
    syscall(SYS_futex, &sent_, FUTEX_WAKE_PRIVATE, 1, nullptr, nullptr, 0);
    errno = saved_errno;
  }

  // For one waiter. True if one was sent since the last wait.
  bool wait(int64_t timeout_ns) {
    const timespec timeout{timeout_ns / kSecond, timeout_ns % kSecond};
    syscall(SYS_futex, &sent_, FUTEX_WAIT_PRIVATE, 0, &timeout, nullptr, 0);
    return sent_.exchange(0) != 0;
  }

 private:
  std::atomic<uint32_t> sent_{0};
};

}  // namespace gilmon
