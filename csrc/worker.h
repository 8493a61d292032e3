// A native background thread that never needs the GIL and stays out of the program's way.
#pragma once

#include <signal.h>

#include <functional>
#include <future>
#include <mutex>
#include <thread>
#include <vector>

#include "os/wakeup.h"

namespace gilmon {

// A thread made meanwhile inherits the mask, so no signal meant for the program is delivered to it.
class AllSignalsBlocked {
 public:
  AllSignalsBlocked() {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous_);
  }
  ~AllSignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }
  AllSignalsBlocked(const AllSignalsBlocked&) = delete;
  AllSignalsBlocked& operator=(const AllSignalsBlocked&) = delete;

 private:
  sigset_t previous_{};
};

// The interval between the turns of a thread that has nothing to do but to tidy up now and then.
constexpr int64_t kRestingInterval = 2 * kSecond;

class Worker {
 public:
  // Runs `turn`, sleeps for the nanoseconds that it returns or until `wakeup` rings, and repeats.
  Worker(const char* name, Wakeup& wakeup, std::function<int64_t()> turn);
  ~Worker();
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  // Runs `job` on the thread and waits for it; passes on what it throws.
  void call(std::function<void()> job);

 private:
  void run(const char* name);

  Wakeup& wakeup_;
  Wakeup named_;
  std::function<int64_t()> turn_;
  std::mutex mutex_;
  std::vector<std::packaged_task<void()>> jobs_;
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

// A short time slice lets the scheduler run us as soon as we wake (Linux 6.12 on), at no more
// than our share of the CPU. A late sample is a missed hold.
void ask_for_prompt_wakeups();

// Writes to stderr unless that would block: a full pipe must not hold up a stop.
void print_to_stderr(const std::string& text);

}  // namespace gilmon
