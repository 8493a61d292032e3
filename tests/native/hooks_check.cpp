// Drives the real hooks and rings against the toy GIL, for the sanitizers.
#include <semaphore.h>
#include <signal.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <set>
#include <thread>
#include <utility>

#include "hooks/block_log.h"
#include "hooks/gil_hooks.h"
#include "hooks/marks.h"

extern "C" {
pthread_mutex_t* toy_mutex();
void toy_take();
void toy_drop();
int toy_wait(sem_t* lock);
int toy_timedwait(sem_t* lock, const timespec* deadline);
int toy_post(sem_t* lock);
int toy_yield();
}

namespace {

using gilmon::g_blocks;
using gilmon::g_events;
using gilmon::g_marks;
using gilmon::g_pauses;

void require(bool condition, const char* what) {
  if (condition) return;
  std::fprintf(stderr, "failed: %s\n", what);
  std::abort();
}

struct Checker {
  uint64_t events = 0, acquires = 0, waits = 0, gaps = 0, previous = 0;
  uint32_t tid = 0, holder = 0;
  bool known = true;

  void thread(uint32_t next) {
    tid = next;
    gaps += next == gilmon::kGap;
    known = known && next != gilmon::kGap;
  }

  void event(gilmon::EventKind kind, uint64_t when) {
    require(when > previous, "events come in order");
    previous = when;
    ++events;
    waits += kind == gilmon::kWait;
    if (kind == gilmon::kAcquire) {
      require(!known || holder == 0, "holds do not overlap");
      ++acquires;
      holder = tid;
      known = true;
    } else if (kind == gilmon::kRelease) {
      require(!known || holder == tid, "the holder releases");
      holder = 0;
      known = true;
    }
  }
};

void cycle(int rounds) {
  for (int i = 0; i < rounds; ++i) {
    toy_take();
    if (i % 16 == 0) std::this_thread::yield();
    toy_drop();
  }
}

gilmon::Awaited always_a_lock(const void*, const void* semaphore, bool) {
  return {gilmon::kAwaitsLock, reinterpret_cast<uintptr_t>(semaphore)};
}

void start(bool has_gil = true) {
  static const gilmon::Interpreter toy{
      reinterpret_cast<const void*>(&toy_take),
      [] {
        toy_drop();
        toy_take();
      },
      []() -> const void* { return nullptr; },
      [](const void*) -> uint32_t { return 7; },
      [](pthread_cond_t*, pthread_cond_t*) { return toy_mutex(); },
      []() -> uint32_t { return 0; },
  };
  static const gilmon::Interpreter free_threaded = [] {
    gilmon::Interpreter copy = toy;
    copy.awaited = always_a_lock;
    return copy;
  }();
  g_events.reset();
  g_blocks.reset();
  g_pauses.reset();
  g_marks.reset(has_gil);
  g_marks.enabled = g_marks.is_heard = true;
  toy_take();
  gilmon::install_hooks(has_gil ? toy : free_threaded);
  gilmon::set_hooks_recording(true);
  toy_drop();
}

// More threads than rings, while one thread drains and looks at the state as the sampler does.
void check_churn() {
  constexpr int kWaves = 3, kThreads = 48, kRounds = 500;
  start();
  Checker checker;
  std::atomic<bool> done{false};
  std::thread consumer([&] {
    while (!done) {
      g_events.wake_on_wait = true;
      g_events.drain(checker);
      for (const gilmon::Waiter& waiter : g_events.waiters()) g_events.still_waits(waiter);
      g_events.hold();
      g_events.wait_wakeup.wait(100000);
    }
  });
  for (int wave = 0; wave < kWaves; ++wave) {
    std::vector<std::thread> threads;
    for (int i = 0; i < kThreads; ++i) threads.emplace_back(cycle, kRounds);
    for (std::thread& thread : threads) thread.join();
  }
  done = true;
  consumer.join();
  gilmon::remove_hooks();
  g_events.drain(checker);
  require(checker.acquires == kWaves * kThreads * kRounds, "every acquire is seen");
  require(checker.waits > 0 && g_events.dropped() == 0, "waits are seen and nothing is dropped");
}

void check_overflow() {
  constexpr int kRounds = 300000;
  start();
  Checker checker;
  cycle(kRounds);
  g_events.drain(checker);
  cycle(10);
  gilmon::remove_hooks();
  g_events.drain(checker);
  require(g_events.dropped() > 0 && checker.gaps == 1, "an overflow leaves one gap");
  require(checker.events + g_events.dropped() == 2 * (kRounds + 10), "every loss is counted");
}

void check_start_and_stop_under_load() {
  std::atomic<bool> done{false};
  std::thread busy([&] {
    while (!done) cycle(10);
  });
  for (int i = 0; i < 50; ++i) {
    start();
    Checker checker;
    cycle(50);
    gilmon::remove_hooks();
    g_events.drain(checker);
    require(checker.acquires >= 50, "a new start records");
  }
  done = true;
  busy.join();
}

std::vector<gilmon::Block> stop_and_take_blocks() {
  gilmon::remove_hooks();
  std::vector<gilmon::Block> blocks;
  g_blocks.drain(blocks);
  return blocks;
}

void await_block(const std::atomic<uint32_t>& tid) {
  while (tid == 0 || !g_blocks.is_blocked(tid)) std::this_thread::yield();
}

// A token goes round a ring of threads, each of which has one waker, while the sampler looks on.
void check_wakers() {
  constexpr size_t kThreads = 40, kLaps = 50;
  start();
  std::array<sem_t, kThreads> locks{};
  std::array<std::atomic<uint32_t>, kThreads> tids{};
  for (sem_t& lock : locks) sem_init(&lock, 0, 0);
  std::atomic<bool> done{false};
  std::thread sampler([&] {
    while (!done) {
      for (const gilmon::BlockedThread& thread : g_blocks.blocked()) g_blocks.name_stack(thread, 3);
      g_blocks.doubt_stacks();
      g_events.wait_wakeup.wait(100000);
    }
  });
  std::vector<std::thread> threads;
  for (size_t i = 0; i < kThreads; ++i) {
    threads.emplace_back([&, i] {
      tids[i] = gilmon::current_tid();
      for (size_t lap = 0; lap < kLaps; ++lap) {
        if (i != 0 || lap != 0) toy_wait(&locks[i]);
        if (i == kThreads - 1 && lap == kLaps - 1) return;
        await_block(tids[(i + 1) % kThreads]);
        toy_post(&locks[(i + 1) % kThreads]);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  done = true;
  sampler.join();
  const std::vector<gilmon::Block> blocks = stop_and_take_blocks();
  require(blocks.size() == kThreads * kLaps - 1, "every block is seen");
  for (const gilmon::Block& block : blocks) {
    const size_t index = std::find(tids.begin(), tids.end(), block.tid) - tids.begin();
    require(block.waker == tids[(index + kThreads - 1) % kThreads], "its waker is named");
  }
}

sem_t g_lock;

void check_errors_signals_and_cancellation() {
  start();
  sem_init(&g_lock, 0, 0);
  const timespec past{};
  require(toy_timedwait(&g_lock, &past) == -1 && errno == ETIMEDOUT, "a timeout keeps its errno");

  struct sigaction action{};
  action.sa_handler = [](int number) { number == SIGUSR1&& toy_post(&g_lock); };
  sigaction(SIGUSR1, &action, nullptr);
  sigaction(SIGUSR2, &action, nullptr);
  std::atomic<uint32_t> tid{0};
  std::thread waiter([&] {
    tid = gilmon::current_tid();
    errno = EDOM;
    require(toy_wait(&g_lock) == 0 && errno == EDOM, "a wait leaves errno alone");
  });
  await_block(tid);
  raise(SIGUSR1);
  waiter.join();
  const std::vector<gilmon::Block> blocks = stop_and_take_blocks();
  require(blocks.size() == 2 && blocks[0].waker == 0, "a timeout has no waker");
  require(blocks[1].waker == gilmon::current_tid(), "a signal handler can wake");

  // The sanitizers put off signals in a wait, and lose track of a stack that is cancelled.
#if !defined(__SANITIZE_THREAD__) && !defined(__SANITIZE_ADDRESS__)
  start();
  tid = 0;
  std::atomic<bool> interrupted{false};
  waiter = std::thread([&] {
    tid = gilmon::current_tid();
    require(toy_wait(&g_lock) == -1 && errno == EINTR, "a signal still interrupts a wait");
    interrupted = true;
    for (;;) toy_wait(&g_lock);
  });
  await_block(tid);
  for (; !interrupted; usleep(1000)) pthread_kill(waiter.native_handle(), SIGUSR2);
  await_block(tid);
  pthread_cancel(waiter.native_handle());
  waiter.join();
  require(g_blocks.blocked().empty(), "a cancelled thread is not blocked");
  gilmon::remove_hooks();
#endif
}

void check_block_across_recordings() {
  sem_init(&g_lock, 0, 0);
  start();
  std::atomic<uint32_t> tid{0};
  std::thread waiter([&] {
    tid = gilmon::current_tid();
    toy_wait(&g_lock);
  });
  await_block(tid);
  gilmon::remove_hooks();
  g_blocks.release_memory();
  start();
  toy_post(&g_lock);
  waiter.join();
  require(stop_and_take_blocks().size() == 1, "a block ends in the next recording");
}

// Pairs of threads spin, park and mark with nothing to keep them apart, while one thread drains as
// the writer does and another looks on as the sampler does.
void check_parallel_writers() {
  constexpr uint32_t kThreads = 16, kRounds = 2000;
  start(false);
  std::array<sem_t, kThreads> locks{};
  for (uint32_t i = 0; i < kThreads; ++i) sem_init(&locks[i], 0, i % 2);
  std::atomic<bool> done{false};
  std::vector<gilmon::Mark> marks;
  std::vector<gilmon::Pause> pauses;
  const auto drain = [&] {
    g_marks.drain(marks);
    g_pauses.drain(pauses);
  };
  std::thread writer([&] {
    for (; !done; usleep(100)) drain();
  });
  std::thread sampler([&] {
    for (; !done; g_events.wait_wakeup.wait(100000)) {
      for (const gilmon::PausedThread& thread : g_pauses.paused()) g_pauses.goes_on(thread);
      g_events.wake_on_wait = true;
    }
  });
  std::vector<std::thread> threads;
  for (uint32_t i = 0; i < kThreads; ++i) {
    threads.emplace_back([&, i] {
      for (uint32_t round = 0; round < kRounds; ++round) {
        g_marks.record(gilmon::kStep, round);
        toy_yield();
        toy_post(&locks[i ^ 1]);
        toy_wait(&locks[i]);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  done = true;
  writer.join();
  sampler.join();
  drain();
  require(stop_and_take_blocks().empty(), "a pause is no block");

  std::map<uint32_t, uint32_t> marked, parked;
  uint64_t previous = 0;
  for (const gilmon::Mark& mark : marks) {
    require(mark.value == marked[mark.tid_and_kind]++, "no mark is lost or torn");
    require(mark.ticks + 4096 >= std::exchange(previous, mark.ticks), "marks come in order");
  }
  require(marks.size() == kThreads * kRounds, "every mark is seen");
  std::map<uint32_t, uint64_t> ended;
  for (const gilmon::Pause& pause : pauses) {
    require(pause.began >= std::exchange(ended[pause.tid], pause.ticks), "pauses do not overlap");
    require(pause.spun_ticks <= pause.spent_ticks && pause.spent_ticks <= pause.ticks - pause.began,
            "a pause has no more time than it lasted");
    parked[pause.tid] += pause.spent_ticks > pause.spun_ticks;
  }
  require(parked.size() == kThreads, "every thread's pauses are seen");
  for (const auto& [tid, count] : parked) require(count == kRounds, "every park is seen once");
  require(!g_pauses.anyone_waits(), "nobody is left waiting");
}

void check_start_and_stop_without_a_gil() {
  std::atomic<bool> done{false};
  start(false);
  std::vector<std::thread> threads;
  for (int i = 0; i < 4; ++i) {
    threads.emplace_back([&] {
      while (!done) {
        g_marks.record(gilmon::kStep, 0);
        toy_yield();
      }
    });
  }
  for (int i = 0; i < 50; ++i) {
    std::vector<gilmon::Mark> marks;
    std::vector<gilmon::Pause> pauses;
    while (marks.empty()) g_marks.drain(marks);
    g_pauses.drain(pauses);
    g_marks.enabled = false;
    g_pauses.recording = false;
    g_marks.release_memory();
    g_pauses.release_memory();
    g_marks.reset(false);
    g_pauses.reset();
    g_marks.enabled = g_pauses.recording = true;
  }
  done = true;
  for (std::thread& thread : threads) thread.join();
  gilmon::remove_hooks();
}

}  // namespace

int main() {
  gilmon::choose_clock();
  check_churn();
  check_overflow();
  check_start_and_stop_under_load();
  check_wakers();
  check_errors_signals_and_cancellation();
  check_block_across_recordings();
  check_parallel_writers();
  check_start_and_stop_without_a_gil();
  std::puts("all hold");
}
