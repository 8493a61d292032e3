// Instants that the program's threads report: steps, collections, calls and timed spans.
#pragma once

#include <mutex>
#include <unordered_map>

#include "hooks/event_log.h"

namespace gilmon {

// Part of the spool format; gilmon/spool/layout.py has the same list.
enum MarkKind : uint32_t {
  kStep = 1,
  kOptimizerStep = 2,  // value: which optimizer
  kRunQueue = 3,       // value: the thread's run-queue time in microseconds, modulo 2^32
  kSpanBegin = 4,      // value: what kind of span
  kSpanEnd = 5,
  kCallEnter = 6,  // value: the call that is innermost from now on
  kCallLeave = 7,
  kCallsLost = 8,
  kCpuTime = 9,  // value: the thread's CPU time in microseconds, modulo 2^32
  // value: the pid of the worker that owes the next batch, or zero once it came
  kAwaitsWorker = 10,
  kStepNumber = 11,  // value: how many steps like the one that follows there have been
  kGroup = 12,       // value: the group of ranks that the span which has just ended waited for
};

// The spans of a collection are numbered by its generation; others start above these.
constexpr uint32_t kGenerations = 3;
constexpr uint32_t kOwnWork = 3;

struct Mark {
  uint64_t ticks;
  uint32_t tid_and_kind;  // tid << 8 | kind
  uint32_t value;
};

// One ring serves all threads. The GIL keeps them apart, or else a mutex.
class MarkLog {
 public:
  void reset(bool has_gil) {
    const std::lock_guard lock(producing_);
    ring_.reset();
    has_gil_ = has_gil;
    dropped_ = 0;
    own_work_depth_ = 0;
    collector_tid = 0;
  }

  void release_memory() {
    const std::lock_guard lock(producing_);
    ring_.clear();
  }

  void clear_after_fork() {
    enabled = false;
    // Without a GIL, another thread may have been in the middle of changing the counts.
    if (!producing_.try_lock()) step_counts_ = new StepCounts;
    new (&producing_) std::mutex;
  }

  bool record(MarkKind kind, uint32_t value) {
    std::unique_lock lock(producing_, std::defer_lock);
    if (!has_gil_.load(std::memory_order_relaxed)) lock.lock();
    if (!enabled) return false;
    if (kind == kSpanBegin && value == kOwnWork) ++own_work_depth_;
    if (kind == kSpanEnd && value == kOwnWork && own_work_depth_ > 0) --own_work_depth_;
    if (kind == kStep || kind == kOptimizerStep) note_step();
    if (!is_heard.load(std::memory_order_relaxed)) return false;
    if (ring_.free_space() < decltype(ring_)::kCapacity * 7 / 8) g_events.backlog_wakeup.send();
    if (!ring_.has_room_for(1)) {
      dropped_.fetch_add(1, std::memory_order_relaxed);
      return false;
    }
    ring_.push({ticks(), current_tid() << 8 | kind, value});
    return true;
  }

  // Returns how many steps this optimizer has made before. Zero stands for the program's own marks.
  uint32_t count_step(uint32_t optimizer) {
    constexpr size_t kMostOptimizers = 1000;
    const std::lock_guard lock(producing_);
    if (step_counts_->size() > kMostOptimizers) step_counts_->clear();
    return (*step_counts_)[optimizer]++;
  }

  void drain(std::vector<Mark>& out) { ring_.drain(out); }

  void set_trainer(const void* thread_state) {
    trainer_tid = current_tid();
    trainer_state = thread_state;
  }

  uint64_t dropped() const { return dropped_.load(std::memory_order_relaxed); }

  bool in_own_work() const { return own_work_depth_ > 0; }

  std::atomic<bool> enabled{false};
  // False while nothing takes the records, as in an armed process that nobody has asked.
  std::atomic<bool> is_heard{false};
  std::atomic<int64_t> last_step_ns{0}, usual_step_ns{0};
  // The thread that stepped last, and until then the one that began the recording.
  std::atomic<uint32_t> trainer_tid{0};
  std::atomic<const void*> trainer_state{nullptr};
  // The thread that is collecting garbage, and the code and instruction that set that off.
  std::atomic<uint32_t> collector_tid{0};
  std::atomic<uintptr_t> trigger_code{0};
  std::atomic<uintptr_t> trigger_instruction{0};

 private:
  using StepCounts = std::unordered_map<uint32_t, uint32_t>;

  // The usual step moves a little towards each new one, so that it settles on the median. A second
  // mark of the same step, as by an optimizer and then by the program, is no step.
  void note_step() {
    const int64_t now = monotonic_ns(), before = last_step_ns.exchange(now), usual = usual_step_ns;
    const int64_t length = now - before;
    if (before == 0 || length < kMillisecond / 5) return;
    usual_step_ns = usual == 0 ? length : length > usual ? usual + usual / 8 : usual - usual / 8;
  }

  std::atomic<bool> has_gil_{false};
  std::mutex producing_;
  // Never destroyed: a daemon thread may step while the process exits.
  StepCounts* step_counts_ = new StepCounts;
  Ring<Mark, 1 << 20> ring_;
  std::atomic<uint64_t> dropped_{0};
  std::atomic<int> own_work_depth_{0};
};

inline MarkLog g_marks;

}  // namespace gilmon
