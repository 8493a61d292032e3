// Where one of gilmon's Python threads sleeps until there is work for it.
#pragma once

#include <signal.h>

#include <memory>

#include "os/procfs.h"
#include "os/wakeup.h"

namespace gilmon {

class Channel {
 public:
  // A sleeping thread of ours blocks all signals, or it could take one that the program waits for.
  // But the user's code must not run like that: the processes that it starts would inherit it.
  explicit Channel(bool runs_users_code) : runs_users_code_(runs_users_code) {
    pthread_sigmask(SIG_SETMASK, nullptr, &makers_mask_);
  }

  void wait(int64_t timeout_ns) {
    sigset_t mask;
    sigfillset(&mask);
    pthread_sigmask(SIG_SETMASK, &mask, nullptr);
    wakeup->wait(timeout_ns);
    if (!runs_users_code_) return;
    // It gets the mask that a thread of the program's would have inherited, and also blocks what
    // the main thread has come to block since.
    mask = makers_mask_;
    const uint64_t now = status_field(read_file("/proc/self/status"), "SigBlk:", 16);
    // A thread blocks all signals for a moment whenever it starts a thread or a process.
    if ((now >> (SIGSEGV - 1) & 1) == 0) blocked_by_main_ = now;
    for (int number = 1; number <= 64; ++number) {
      if ((blocked_by_main_ >> (number - 1) & 1) != 0) sigaddset(&mask, number);
    }
    pthread_sigmask(SIG_SETMASK, &mask, nullptr);
  }

  const std::shared_ptr<Wakeup> wakeup = std::make_shared<Wakeup>();

 private:
  bool runs_users_code_;
  sigset_t makers_mask_{};
  uint64_t blocked_by_main_ = 0;
};

}  // namespace gilmon
