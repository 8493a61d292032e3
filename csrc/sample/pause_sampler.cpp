#include "sample/pause_sampler.h"

#include <algorithm>
#include <utility>

namespace gilmon {
namespace {

// A pause that never ends has only these notes to show for it.
constexpr int64_t kNotingInterval = 100 * kMillisecond;
constexpr size_t kMostSampled = 8;

// This is the rule of gilmon/sites.py. A user's own folder may well be named after a Python.
bool is_library(const std::string& file) {
  const auto has = [&](const char* part) { return file.find(part) != std::string::npos; };
  if (file.rfind("<frozen ", 0) == 0 || has("/site-packages/") || has("/dist-packages/")) {
    return true;
  }
  for (const std::string_view folder : {"/lib/python3.", "/lib64/python3."}) {
    const size_t start = file.rfind(folder);
    if (start == std::string::npos) continue;
    const size_t end = file.find_first_not_of("0123456789t", start + folder.size());
    if (end != std::string::npos && file[end] == '/') return true;
  }
  return false;
}

}  // namespace

std::optional<int64_t> PauseSampler::turn() {
  const std::vector<PausedThread> paused = g_pauses.paused();
  std::map<uint32_t, Watched> earlier = std::exchange(watched_, {});
  if (paused.empty()) {
    samplers_.clear();
    return std::nullopt;
  }
  const int64_t now = monotonic_ns(), cpu_ns = read_clock(CLOCK_THREAD_CPUTIME_ID);
  culprits_.look(paused);
  look_ns_ = read_clock(CLOCK_THREAD_CPUTIME_ID) - cpu_ns;

  // By the thread to sample, one that waits for it.
  std::map<uint32_t, PausedThread> wanted;
  std::optional<PausedThread> unexplained;
  int64_t newest_ns = 0;
  for (const PausedThread& thread : paused) {
    Watched& watched = watched_[thread.tid] = earlier[thread.tid];
    if (watched.since != thread.since) watched = {thread.since, now, 0, {}};
    newest_ns = std::max(newest_ns, watched.first_seen_ns);
    const PauseCulprits::Verdict verdict = culprits_.verdict(thread);
    if (watched.stack == 0) read_stack(thread, watched);
    if (is_only_a_signal(thread, watched, verdict)) {
      note(thread, watched, {});
      continue;
    }
    if (g_pauses.goes_on(thread)) note(thread, watched, verdict);
    if (verdict.kind != kAwaitsLock && !culprits_.laggards().empty()) {
      for (const uint32_t laggard : culprits_.laggards()) wanted.emplace(laggard, thread);
    } else if (verdict.culprit != 0) {
      wanted.emplace(verdict.culprit, thread);
    } else if (verdict.kind == kAwaitsLock && !thread.awaited.is_spin) {
      unexplained = thread;
    }
  }
  if (unexplained) add_suspects(wanted, *unexplained);
  sample(wanted);
  note_stop(paused);
  return now - newest_ns;
}

void PauseSampler::read_stack(const PausedThread& thread, Watched& watched) {
  const auto frames = reader_.frames.raw_frames(address_of(thread.thread_state));
  const auto stack = frames ? reader_.frames.resolve(*frames) : std::nullopt;
  if (!stack || !g_pauses.goes_on(thread)) return;
  watched.stack = table_.id_of(*stack);
  watched.is_in_library = !stack->frames.empty() && is_library(stack->frames.front().file);
}

// Libraries keep an idle thread on a lock that it has taken itself, for another to release. Nobody
// is seen to own such a lock, but neither is one that is being handed over, so it takes two looks.
bool PauseSampler::is_only_a_signal(const PausedThread& thread, Watched& watched,
                                    const PauseCulprits::Verdict& verdict) {
  watched.has_had_owner |= verdict.kind == kAwaitsLock && verdict.culprit != 0;
  if (!verdict.is_ownerless || watched.has_had_owner || !watched.is_in_library) return false;
  return ++watched.ownerless_looks >= 2 && is_python_lock(reader_.frames, thread.awaited) &&
         g_pauses.dismiss(thread);
}

void PauseSampler::note(const PausedThread& thread, Watched& watched,
                        const PauseCulprits::Verdict& verdict) {
  const int64_t now = monotonic_ns();
  // A look between two states of a stop, or two owners of a lock, finds nobody. That is no news.
  const bool is_news = verdict.kind == kNoPause ||
                       (verdict.culprit != 0 && (verdict.culprit != watched.noted.culprit ||
                                                 verdict.kind != watched.noted.kind)) ||
                       (verdict.is_ownerless && watched.noted.culprit != 0);
  if (!is_news && now - watched.noted_ns < kNotingInterval) return;
  if (is_news || watched.noted.kind == kNoPause) watched.noted = verdict;
  watched.noted_ns = now;
  g_pauses.record({ticks(), thread.since, 0, 0, 0, thread.tid, watched.noted.culprit,
                   watched.noted.kind, 1, watched.stack, 0});
}

// The owner of a lock that was taken by a plain call shows only as it lets go. Until then any
// thread that is not blocked may be the one.
void PauseSampler::add_suspects(std::map<uint32_t, PausedThread>& wanted,
                                const PausedThread& waiter) {
  for (const bool is_attached : {true, false}) {
    for (const auto& [tid, status] : culprits_.threads()) {
      if (wanted.size() >= kMostSampled) return;
      if (status.is_attached == is_attached && !g_blocks.is_blocked(tid))
        wanted.emplace(tid, waiter);
    }
  }
}

void PauseSampler::sample(const std::map<uint32_t, PausedThread>& wanted) {
  // A thread may have ended since it was found to own a lock.
  const auto& threads = culprits_.threads();
  for (auto entry = samplers_.begin(); entry != samplers_.end();) {
    const bool stays = wanted.count(entry->first) != 0 && threads.count(entry->first) != 0;
    entry = stays ? std::next(entry) : samplers_.erase(entry);
  }
  for (const auto& pair : wanted) {
    const uint32_t tid = pair.first;
    const PausedThread& waiter = pair.second;
    const auto status = threads.find(tid);
    const bool has_room = samplers_.size() < kMostSampled || samplers_.count(tid) != 0;
    if (status == threads.end() || !has_room) continue;
    samplers_.try_emplace(tid, records_, reader_, table_, faults_)
        .first->second.sample({tid, waiter.since}, status->second.thread.state,
                              [&] { return g_pauses.goes_on(waiter); });
  }
}

void PauseSampler::offer(const CpuSnapshot* snapshot) {
  for (auto& [tid, sampler] : samplers_) sampler.offer(snapshot);
}

// There is one timer, so the threads take turns. It fires only at the kernel's tick, and never for
// a thread that is asleep.
void PauseSampler::request_snapshot() {
  constexpr int64_t kLongestTick = 10 * kMillisecond;
  const bool is_pending = samplers_.count(timer_.pending_tid()) != 0;
  if (samplers_.empty() || (is_pending && monotonic_ns() - timed_ns_ < kLongestTick)) return;
  const auto next = samplers_.upper_bound(last_timed_);
  last_timed_ = (next != samplers_.end() ? next : samplers_.begin())->first;
  timed_ns_ = monotonic_ns();
  const auto status = culprits_.threads().find(last_timed_);
  if (status != culprits_.threads().end()) timer_.request(last_timed_, status->second.thread.state);
}

void PauseSampler::renew() {
  samplers_.clear();
  for (auto& [tid, watched] : watched_) watched.stack = watched.noted_ns = 0;
}

void PauseSampler::note_stop(const std::vector<PausedThread>& paused) {
  Contenders stop{culprits_.requester(), {}, {}, Hindrance::kRequester};
  const uint64_t now = scale_.update().ticks;
  uint64_t since = now;
  for (const PausedThread& thread : paused) {
    if (thread.awaited.kind == kAwaitsLock) continue;
    stop.waiters.push_back(thread.tid);
    since = std::min(since, thread.since);
  }
  if (stop.waiters.empty()) return;
  if (!culprits_.laggards().empty()) {
    stop.holder = culprits_.laggards().front();
    stop.hindrance = Hindrance::kLaggard;
  }
  if (const auto sampler = samplers_.find(stop.holder); sampler != samplers_.end()) {
    stop.holder_frames = sampler->second.native_frames;
  }
  stop_ = std::move(stop);
  stopped_ns_ = scale_.duration_ns(static_cast<int64_t>(now - since));
  stop_seen_ns_ = monotonic_ns();
}

// A look can fall between two of the requester's waits, so the last one that saw it counts a while.
bool PauseSampler::has_seen_stop_lately() const {
  return monotonic_ns() - stop_seen_ns_ < std::min(stopped_ns_ / 2, 3 * kNotingInterval);
}

Contenders PauseSampler::stop() const {
  return has_seen_stop_lately() ? stop_ : Contenders{0, {}, {}, Hindrance::kRequester};
}

int64_t PauseSampler::stopped_ns() const { return has_seen_stop_lately() ? stopped_ns_ : 0; }

}  // namespace gilmon
