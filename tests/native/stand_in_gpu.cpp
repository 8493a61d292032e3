// A GPU that is only a clock: one queue in which a kernel costs time and no core. With RUNTIME it
// builds the runtime, and without it a library that imports that as torch does. With HIP, both
// go by ROCm's names.
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#ifdef HIP
#define API(name) hip##name
#else
#define API(name) cuda##name
#endif

struct Size {
  unsigned x, y, z;
};
constexpr int kToHost = 2, kWrongArguments = 1;

extern "C" {
int API(LaunchKernel)(const void*, Size, Size, void**, size_t, void*);
int API(MemcpyAsync)(void*, const void*, size_t, int, void*);
int API(StreamSynchronize)(void*);
int API(DeviceSynchronize)();
int API(EventRecord)(int64_t*, void*);
int API(EventSynchronize)(int64_t*);
int hipMemcpyWithStream(void*, const void*, size_t, int, void*);
}

#ifdef RUNTIME
namespace {
constexpr int kPlaces = 1024;
constexpr int64_t kLongRest = 10'000'000, kWakingUp = 100'000;
int64_t g_busy_until = 0, g_ends[kPlaces], g_launches = 0, g_calls = 0;

int64_t now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}
int64_t next_free() { return now() > g_busy_until ? now() : g_busy_until; }

int spin_until(int64_t end) {
  __atomic_add_fetch(&g_calls, 1, __ATOMIC_RELAXED);
  while (now() < end) sched_yield();
  return 0;
}
}  // namespace

extern "C" {
// The one argument of a kernel is its time in nanoseconds. With none, the call does nothing.
int API(LaunchKernel)(const void*, Size grid, Size block, void** arguments, size_t shared,
                      void* stream) {
  if (arguments == nullptr) return 0;
  const bool is_whole = grid.x == 1 && grid.y == 2 && grid.z == 3 && block.x == 4 && block.y == 5 &&
                        block.z == 6 && shared == 7 && stream == nullptr;
  if (!is_whole) return kWrongArguments;
  int64_t& place = g_ends[g_launches++ % kPlaces];
  // As on a real GPU, the first launch after a long rest is slow, although the queue is empty.
  spin_until(now() > g_busy_until + kLongRest ? now() + kWakingUp : place);
  place = g_busy_until = next_free() + *static_cast<int64_t*>(arguments[0]);
  return 0;
}
// A copy moves four bytes in a nanosecond.
int API(MemcpyAsync)(void*, const void*, size_t bytes, int, void*) {
  return spin_until(g_busy_until = next_free() + static_cast<int64_t>(bytes / 4));
}
int hipMemcpyWithStream(void*, const void*, size_t, int, void*) { return spin_until(g_busy_until); }
int API(StreamSynchronize)(void* stream) {
  if (stream == nullptr) return spin_until(g_busy_until);
  errno = ENODEV;
  return kWrongArguments;
}
int API(DeviceSynchronize)() { return spin_until(g_busy_until); }
int API(EventRecord)(int64_t* event, void*) {
  *event = next_free();
  return spin_until(0);
}
int API(EventSynchronize)(int64_t* event) { return spin_until(*event); }
int64_t calls() { return g_calls; }
}
#else
namespace {
int64_t g_events[16];

int launch_by(decltype(&API(LaunchKernel)) function, int64_t nanoseconds) {
  void* arguments[] = {&nanoseconds};
  return function(nullptr, {1, 2, 3}, {4, 5, 6}, arguments, 7, nullptr);
}
}  // namespace

#define QUOTED(name) #name
#define NAME_OF(name) QUOTED(name)

extern "C" {
int launch(int64_t nanoseconds) {
  void* arguments[] = {&nanoseconds};
  return API(LaunchKernel)(nullptr, {1, 2, 3}, {4, 5, 6}, arguments, 7, nullptr);
}
// As cuBLAS and Triton do, it reaches the runtime by no import.
int launch_unseen(int64_t nanoseconds) {
  static void* function = dlsym(RTLD_DEFAULT, NAME_OF(API(LaunchKernel)));
  return launch_by(reinterpret_cast<decltype(&API(LaunchKernel))>(function), nanoseconds);
}
void launch_nothing(int times) {
  for (int i = 0; i < times; ++i) API(LaunchKernel)(nullptr, {}, {}, nullptr, 0, nullptr);
}
int copy(size_t bytes) {
  return API(MemcpyAsync)(nullptr, nullptr, bytes, kToHost, nullptr) |
         API(StreamSynchronize)(nullptr);
}
int item() {
#ifdef HIP
  return hipMemcpyWithStream(nullptr, nullptr, 4, kToHost, nullptr);
#else
  return copy(4);
#endif
}
// It calls back into Python on a thread that has the name of one of autograd's, as a hook would.
void on_autograds_thread(void* (*work)(void*)) {
  static auto* pending = work;
  pthread_t thread{};
  const auto run = [](void*) {
    pthread_setname_np(pthread_self(), "pt_autograd_0");
    return pending(nullptr);
  };
  pthread_create(&thread, nullptr, run, nullptr);
  pthread_join(thread, nullptr);
}
int fail() { return API(StreamSynchronize)(g_events); }
int synchronize() { return API(DeviceSynchronize)(); }
int record(int number) { return API(EventRecord)(&g_events[number % 16], nullptr); }
int wait_for(int number) { return API(EventSynchronize)(&g_events[number % 16]); }
}
#endif
