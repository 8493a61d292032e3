#include "worker.h"

#include <poll.h>
#include <sys/prctl.h>
#include <sys/resource.h>

#include <climits>

namespace gilmon {

Worker::Worker(const char* name, Wakeup& wakeup, std::function<int64_t()> turn)
    : wakeup_(wakeup), turn_(std::move(turn)) {
  const AllSignalsBlocked blocked;
  thread_ = std::thread([this, name] { run(name); });
  // Until it has its name, a fork would take it for one of the program's and warn.
  named_.wait(kSecond);
}

Worker::~Worker() {
  stopping_ = true;
  wakeup_.send();
  thread_.join();
}

void Worker::call(std::function<void()> job) {
  std::packaged_task<void()> task(std::move(job));
  std::future<void> done = task.get_future();
  {
    const std::lock_guard lock(mutex_);
    jobs_.push_back(std::move(task));
  }
  wakeup_.send();
  done.get();
}

void Worker::run(const char* name) {
  pthread_setname_np(pthread_self(), name);
  named_.send();
  while (!stopping_) {
    std::vector<std::packaged_task<void()>> jobs;
    {
      const std::lock_guard lock(mutex_);
      jobs.swap(jobs_);
    }
    for (auto& job : jobs) job();
    int64_t delay = 100 * kMillisecond;
    try {
      delay = turn_();
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
      // Letting it out would abort the program. What this turn missed shows as unknown or dropped.
    }
    wakeup_.wait(delay);
  }
}

void ask_for_prompt_wakeups() {
  prctl(PR_SET_TIMERSLACK, 1000);
  struct {
    uint32_t size = 48, policy = SCHED_OTHER;
    uint64_t flags = 0;
    int32_t nice = getpriority(PRIO_PROCESS, 0);
    uint32_t priority = 0;
    uint64_t slice_ns = 100 * kMicrosecond, deadline = 0, period = 0;
  } attributes;
  syscall(SYS_sched_setattr, 0, &attributes, 0);
}

void print_to_stderr(const std::string& text) {
  for (size_t done = 0; done < text.size();) {
    pollfd target{STDERR_FILENO, POLLOUT, 0};
    if (poll(&target, 1, 500) != 1) return;
    const ssize_t count =
        write(STDERR_FILENO, text.data() + done, std::min<size_t>(text.size() - done, PIPE_BUF));
    if (count <= 0) return;
    done += static_cast<size_t>(count);
  }
}

}  // namespace gilmon
