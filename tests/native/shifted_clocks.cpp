// Preloaded, this gives a process clocks that it can change without touching the machine's.
#include <dlfcn.h>
#include <fcntl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdarg>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <ctime>

namespace {

constexpr int64_t kSecond = 1'000'000'000;
std::atomic<int64_t> g_wall_shift{0}, g_monotonic_shift{0};

int real_time(clockid_t clock, timespec* time) {
  static const auto next =
      reinterpret_cast<decltype(&real_time)>(dlsym(RTLD_NEXT, "clock_gettime"));
  return next(clock, time);
}

}  // namespace

extern "C" {

void step_wall_clock(int64_t nanoseconds) { g_wall_shift += nanoseconds; }

// As in a sandbox that has just been started.
void restart_monotonic_clock() {
  timespec now{};
  real_time(CLOCK_MONOTONIC, &now);
  g_monotonic_shift = 1000 - now.tv_sec * kSecond - now.tv_nsec;
}

int clock_gettime(clockid_t clock, timespec* time) {
  const int result = real_time(clock, time);
  const int64_t shift = clock == CLOCK_REALTIME    ? g_wall_shift.load()
                        : clock == CLOCK_MONOTONIC ? g_monotonic_shift.load()
                                                   : 0;
  const int64_t total = time->tv_sec * kSecond + time->tv_nsec + shift;
  if (result == 0) *time = {total / kSecond, total % kSecond};
  return result;
}

// With NO_CYCLE_COUNTER set, the kernel seems not to say which clock it trusts.
int open(const char* path, int flags, ...) {
  va_list more;
  va_start(more, flags);
  const int mode = va_arg(more, int);
  va_end(more);
  const bool is_hidden = getenv("NO_CYCLE_COUNTER") && strstr(path, "current_clocksource");
  return static_cast<int>(syscall(SYS_openat, AT_FDCWD, is_hidden ? "" : path, flags, mode));
}
}
