#include "sample/inspector.h"

#include <algorithm>
#include <utility>

#include "cpython/free_threading.h"
#include "hooks/device_hooks.h"
#include "os/procfs.h"

namespace gilmon {
namespace {

constexpr int64_t kPeriod = 100 * kMillisecond;

std::string status_text(const std::string& status, const std::string& key) {
  const size_t found = status.find(key);
  if (found == std::string::npos) return "";
  const size_t start = found + key.size();
  return status.substr(start, status.find('\n', start) - start);
}

}  // namespace

void Inspector::name_later(uint32_t id, NativeFrame frame) {
  const std::lock_guard lock(mutex_);
  unnamed_ids_.push_back(id);
  unnamed_frames_.push_back(std::move(frame));
}

std::vector<Symbol> Inspector::names_of(const std::vector<NativeFrame>& frames) {
  constexpr size_t kMaxNames = 4096;
  if (names_.size() >= kMaxNames) names_.clear();
  std::vector<NativeFrame> unknown;
  for (const NativeFrame& frame : frames) {
    if (names_.try_emplace({frame.module, frame.function}).second) unknown.push_back(frame);
  }
  std::vector<Symbol> symbols = symbolize(unknown);
  for (size_t i = 0; i < unknown.size(); ++i) {
    names_[{unknown[i].module, unknown[i].function}] = std::move(symbols[i]);
  }
  symbols.clear();
  for (const NativeFrame& frame : frames) symbols.push_back(names_[{frame.module, frame.function}]);
  return symbols;
}

void Inspector::name_functions() {
  std::vector<uint32_t> ids;
  std::vector<NativeFrame> frames;
  {
    const std::lock_guard lock(mutex_);
    ids.swap(unnamed_ids_);
    frames.swap(unnamed_frames_);
  }
  const std::vector<Symbol> symbols = names_of(frames);
  for (size_t i = 0; i < ids.size(); ++i) {
    records_.add(Note("symbol")
                     .number("id", ids[i])
                     .text("function", symbols[i].function)
                     .text("library", symbols[i].library)
                     .text("path", frames[i].module->path)
                     .number("interpreter", symbols[i].in_interpreter));
  }
}

void Inspector::forget_ended_threads() {
  for (const uint32_t tid : threads_.tids()) {
    if (thread_exists(tid, target_)) continue;
    records_.add(Note("exit").number("tid", tid).number("ticks", static_cast<int64_t>(ticks())));
    threads_.remove(tid);
    noted_.erase(tid);
  }
}

void Inspector::note_threads() {
  const int64_t began_ns = monotonic_ns(), cpu_ns = read_clock(CLOCK_THREAD_CPUTIME_ID);
  forget_ended_threads();
  if (epoch_ != records_.epoch) {
    epoch_ = records_.epoch;
    noted_.clear();
    descriptor_slots_ = 0;
    has_noted_device_ = false;
  }
  if (!target_.is_other() && uses_a_device() && !std::exchange(has_noted_device_, true)) {
    records_.add(Note("device"));
  }
  bool lacks_cores = false;
  for (const uint32_t tid : threads_.tids()) {
    const SchedulerTimes times = scheduler_times(tid, target_).value_or(SchedulerTimes{0, 0});
    const auto [noted, is_new] = noted_.try_emplace(tid, times);
    if (!is_new && noted->second.cpu_ns == times.cpu_ns) continue;
    if (!is_new && !target_.is_other() && gil_is_disabled()) threads_.add(tid);
    lacks_cores |= times.run_queue_ns - noted->second.run_queue_ns >= kPeriod / 5;
    noted->second = times;
    const std::string status = read_thread_file(tid, "status", target_);
    if (status.empty()) continue;
    records_.add(Note("scheduler")
                     .number("tid", tid)
                     .number("ticks", static_cast<int64_t>(ticks()))
                     .text("name", status_text(status, "Name:\t"))
                     .text("cpus", status_text(status, "Cpus_allowed_list:\t"))
                     .number("cpu_ns", static_cast<int64_t>(times.cpu_ns))
                     .number("run_queue_ns", static_cast<int64_t>(times.run_queue_ns)));
    const uint64_t slots = status_field(status, "FDSize:", 10);
    if (slots > descriptor_slots_) {
      descriptor_slots_ = slots;
      records_.add(Note("descriptors").number("slots", static_cast<int64_t>(slots)));
    }
  }
  due_ns_ = began_ns + kPeriod;
  if (target_.is_other()) {
    constexpr int64_t kPartsOfACore = 400;
    const int64_t spent_ns = read_clock(CLOCK_THREAD_CPUTIME_ID) - cpu_ns;
    due_ns_ = std::max(due_ns_, began_ns + kPartsOfACore * spent_ns);
  } else if (lacks_cores) {
    native_threads_.count();
  }
}

void Inspector::note_quota() {
  quota_due_ns_ = monotonic_ns() + kSecond;
  if (const std::optional<CpuQuota> quota = cpu_quota(target_)) {
    records_.add(Note("quota")
                     .number("ticks", static_cast<int64_t>(ticks()))
                     .number("quota_us", quota->quota_us)
                     .number("period_us", quota->period_us)
                     .number("throttled_periods", quota->throttled_periods));
  }
}

void Inspector::catch_up() {
  name_functions();
  note_threads();
  note_quota();
}

int64_t Inspector::turn() {
  name_functions();
  if (monotonic_ns() >= due_ns_) note_threads();
  if (monotonic_ns() >= quota_due_ns_) note_quota();
  return kPeriod;
}

}  // namespace gilmon
