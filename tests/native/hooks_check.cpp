// Drives the real hooks and rings against the toy GIL, for the sanitizers.
#include <cstdio>
#include <cstdlib>
#include <set>
#include <thread>

#include "hooks/event_log.h"
#include "hooks/gil_hooks.h"

extern "C" {
pthread_mutex_t* toy_mutex();
void toy_take();
void toy_drop();
}

namespace {

using gilmon::g_events;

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

void start() {
  const gilmon::Interpreter toy{
      reinterpret_cast<const void*>(&toy_take),
      [] {
        toy_drop();
        toy_take();
      },
      []() -> const void* { return nullptr; },
      [](pthread_cond_t*, pthread_cond_t*) { return toy_mutex(); },
  };
  g_events.reset();
  toy_take();
  gilmon::install_hooks(toy);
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

}  // namespace

int main() {
  gilmon::choose_clock();
  check_churn();
  check_overflow();
  check_start_and_stop_under_load();
  std::puts("all hold");
}
