#include "hooks/hold_watch.h"

#include <algorithm>
#include <map>
#include <utility>

#include "cpython/runtime.h"
#include "hooks/block_log.h"
#include "os/procfs.h"

namespace gilmon::hold_watch {
namespace {

// The first wait may be cut short by our own hook. The second times out, and then the interpreter
// tells the holder to let go before it waits again.
constexpr int kWaitsToTell = 3;
constexpr timespec kBetweenLooks{0, 100'000};

// This is when the last hold began whose thread has been told.
std::atomic<uint64_t> g_told{0};

int64_t read_clock(clockid_t clock) {
  timespec time{};
  clock_gettime(clock, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

struct Look {
  uint64_t since = 0;
  int64_t cpu_ns = 0;
  // While the thread sleeps, this is the time less all that it has waited for a CPU.
  std::optional<int64_t> asleep_ns;
};

Look look_at(const Hold& hold, FileReader& files, ThreadStateReader& states) {
  const auto threads_clock = static_cast<clockid_t>(~hold.tid << 3 | 6);
  Look look{hold.since, read_clock(threads_clock), std::nullopt};
  const int64_t now = monotonic_ns();
  const auto state = states.blocked_state(hold.tid);
  if (state && !is_inside_gil(state->first_argument)) {
    const auto times = scheduler_times(files.read(hold.tid, "schedstat"));
    // If this thread lost its core meanwhile, the time and the state do not belong together.
    if (monotonic_ns() - now < kMillisecond / 2) {
      look.asleep_ns = now - static_cast<int64_t>(times ? times->run_queue_ns : 0);
    }
  }
  return look;
}

}  // namespace

void note_wait() {
  // The GIL's mutex guards these.
  static uint64_t since = 0;
  static int waits = 0;
  if (current_tid() != g_probe_tid) return;
  const uint64_t now_since = g_events.hold().since;
  waits = std::exchange(since, now_since) == now_since ? std::min(waits + 1, kWaitsToTell) : 1;
  if (waits == kWaitsToTell) g_told = since;
}

std::vector<LongHold> watch() {
  FileReader files;
  ThreadStateReader states(files);
  std::map<uint32_t, LongHold> longest;
  Look before;
  int64_t proven_ns = 0;
  for (; g_probe_tid != 0; nanosleep(&kBetweenLooks, nullptr)) {
    const Hold hold = g_events.hold();
    if (hold.since == 0 || hold.since != g_told) continue;
    const Look look = look_at(hold, files, states);
    const int64_t seen_at_ns = read_clock(CLOCK_REALTIME);
    if (g_events.hold().since != hold.since) continue;
    if (look.since != before.since) {
      proven_ns = 0;
    } else if (look.asleep_ns && before.asleep_ns) {
      proven_ns += *look.asleep_ns - *before.asleep_ns;
    } else {
      proven_ns += look.cpu_ns - before.cpu_ns;
    }
    before = look;
    LongHold& own = longest[hold.tid];
    if (proven_ns > own.proven_ns) own = {hold.tid, proven_ns, seen_at_ns};
  }
  std::vector<LongHold> found;
  for (const auto& [tid, hold] : longest) found.push_back(hold);
  return found;
}

}  // namespace gilmon::hold_watch
