#include "sample/native_threads.h"

#include <algorithm>
#include <utility>

#include "sample/stack_reader.h"

namespace gilmon {
namespace {

constexpr int64_t kLongestCountInterval = 8 * kSecond;
// A thread is busy if it is ready to run for one part in so many of the time.
constexpr uint64_t kBusyParts = 20;
constexpr int kMostTries = 5;

bool is_libc(const std::string& library) {
  return library.rfind("libc.", 0) == 0 || library.rfind("libc-", 0) == 0 ||
         library.rfind("libpthread", 0) == 0;
}

}  // namespace

void NativeThreads::count() {
  const int64_t now = monotonic_ns();
  if (now - counted_ns_ < interval_ns_) return;
  const auto elapsed_ns = static_cast<uint64_t>(now - std::exchange(counted_ns_, now));
  interval_ns_ = std::min(interval_ns_ * 3 / 2, kLongestCountInterval);

  const std::vector<uint32_t> known = known_.tids();
  std::map<uint32_t, Seen> earlier = std::exchange(seen_, {});
  std::vector<uint32_t> busy;
  for (const uint32_t tid : thread_ids()) {
    if (std::binary_search(known.begin(), known.end(), tid)) continue;
    const std::optional<SchedulerTimes> times = scheduler_times(tid);
    if (!times) continue;
    const bool is_new = earlier.count(tid) == 0;
    Seen& seen = seen_[tid] = std::move(earlier[tid]);
    const uint64_t before_ns = std::exchange(seen.ready_ns, times->cpu_ns + times->run_queue_ns);
    if (is_new || (seen.ready_ns - before_ns) * kBusyParts < elapsed_ns) continue;
    if (read_thread_file(tid, "comm").rfind("gilmon-", 0) != 0) busy.push_back(tid);
  }
  identify(busy);

  std::map<std::string, int64_t> counts;
  for (const uint32_t tid : busy) ++counts[seen_[tid].library];
  const auto when = static_cast<int64_t>(ticks());
  for (const auto& [library, threads] : counts) {
    records_.add(
        Note("team").number("ticks", when).text("library", library).number("threads", threads));
  }
}

// By the outermost function outside libc, which can be read only while the thread is asleep.
void NativeThreads::identify(const std::vector<uint32_t>& tids) {
  std::unique_ptr<StackReader> reader;
  for (const uint32_t tid : tids) {
    Seen& seen = seen_[tid];
    if (!seen.library.empty() || seen.tries++ >= kMostTries) continue;
    if (reader == nullptr) reader = std::make_unique<StackReader>();
    const std::optional<BlockedState> state = reader->states.blocked_state(tid);
    if (!state) continue;
    for (const NativeFrame& frame : reader->blocked_stack(tid, *state)) {
      const std::string library = frame.module->file_name();
      if (frame.module->is_file() && !is_libc(library)) seen.library = library;
    }
  }
}

}  // namespace gilmon
