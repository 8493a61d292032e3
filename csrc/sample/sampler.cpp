#include "sample/sampler.h"

#include <algorithm>

#include "worker.h"

namespace gilmon {
namespace {

constexpr int64_t kInterval = 300 * kMicrosecond;
constexpr int64_t kLongestInterval = 100 * kMillisecond;
// The reader lets a sample stand for this much time on either side of it.
constexpr int64_t kReachOfASample = 1500 * kMicrosecond;
constexpr int64_t kSamplesInAStay = 12;
// Most waits are over within one sample. Only one in so many of those is worth a timer and a look
// at the waiter.
constexpr uint32_t kBriefWaitsPerLook = 4;

// A hold of a week must not fill the disk: past 90 ms, each sample stands for 1/300 of it.
int64_t interval_after(int64_t waited_ns) {
  return std::clamp(waited_ns / 300, kInterval, kLongestInterval);
}

}  // namespace

int64_t Sampler::turn() {
  if (!tuned_) ask_for_prompt_wakeups();
  tuned_ = true;
  if (table_.renew()) {
    holder_.forget();
    blocks_.renew();
    pauses_.renew();
    loops_.renew();
  }
  const bool was_woken = !g_events.wake_on_wait.exchange(false) && listens_;
  listens_ = false;

  const bool contended = g_events.anyone_waits();
  if (contended) sample_holder();
  const std::optional<int64_t> paused_ns = pauses_.turn();
  const int64_t loops_delay = loops_.turn();
  const CpuSnapshot* snapshot = timer_.take();
  holder_.offer(snapshot);
  pauses_.offer(snapshot);
  loops_.offer(snapshot);
  const Hold hold = g_events.hold();
  if (!contended || hold.since != contended_hold_) {
    contended_hold_ = contended ? hold.since : 0;
    contended_since_ns_ = monotonic_ns();
    holder_.native_frames.clear();
  }
  if (contended && hold.since != 0 && (was_contended_ || ++wakeups_ % kBriefWaitsPerLook == 0)) {
    timer_.request(hold.tid);
    sample_waiters();
  }
  if (!contended) pauses_.request_snapshot();
  const int64_t longest_delay = std::min(blocks_.turn(), loops_delay);
  watchdog_.check(contended_ns(), [&] { return contenders(); });
  if (standstill_.is_due()) standstill_.check(contenders(), contended_ns());

  was_contended_ = contended;
  if (contended) {
    return std::min(std::max(interval_after(contended_ns()), interval_in(hold)), loops_delay);
  }
  if (paused_ns) {
    // Another pause may begin beside one that is long.
    listens_ = !was_woken && interval_after(*paused_ns) > kInterval;
    g_events.wake_on_wait = listens_;
    const int64_t interval = listens_ ? interval_after(*paused_ns) : kInterval;
    return std::min(std::max(interval, pauses_.least_interval()), longest_delay);
  }
  if (!loops_.request_snapshot()) timer_.cancel();
  // Spins that are over before they can be seen would otherwise wake the sampler without end.
  if (was_woken && gil_is_disabled()) return kInterval;
  g_events.wake_on_wait = listens_ = true;
  return g_events.anyone_waits() || g_pauses.anyone_waits() ? 0 : longest_delay;
}

// A line at which holders stay for long needs fewer samples. With only one waiter, any other hold
// that keeps a thread waiting comes with a new wait, and that ends the longer sleep.
int64_t Sampler::interval_in(const Hold& hold) {
  const int64_t longest =
      std::min(kInterval * holder_.usual_stay(hold) / kSamplesInAStay, kReachOfASample);
  if (longest <= kInterval) return kInterval;
  g_events.wake_on_wait = listens_ = true;
  if (!g_events.has_one_waiter() || g_events.hold().since != hold.since) return kInterval;
  // It varies, so that no brief line can keep falling between two samples.
  return longest - static_cast<int64_t>(chance_()) % ((longest - kInterval) / 2 + 1);
}

Contenders Sampler::contenders() const {
  if (contended_hold_ == 0 && gil_is_disabled()) return pauses_.stop();
  const Hold hold = g_events.hold();
  Contenders contenders{hold.since != 0 ? hold.tid : 0, {}, holder_.native_frames};
  for (const Waiter& waiter : g_events.waiters()) contenders.waiters.push_back(waiter.tid);
  return contenders;
}

int64_t Sampler::contended_ns() const {
  return contended_hold_ != 0 ? monotonic_ns() - contended_since_ns_ : pauses_.stopped_ns();
}

int64_t Sampler::rest() {
  timer_.cancel();
  if (!watchdog_.is_on()) return kRestingInterval;
  watchdog_.check(0, [&] { return contenders(); });
  return kLongestInterval;
}

void Sampler::conclude_standstill() {
  turn();
  standstill_.conclude(contenders(), contended_ns());
}

void Sampler::sample_holder() {
  const Hold hold = g_events.hold();
  if (hold.since == 0) return;
  holder_.sample(hold, reader_.frames.holder_state(),
                 [&] { return g_events.hold().since == hold.since; });
}

void Sampler::sample_waiters() {
  std::vector<Waiter> waiters = g_events.waiters();
  std::sort(waiters.begin(), waiters.end(),
            [](const Waiter& a, const Waiter& b) { return a.since < b.since; });
  int budget = 8;  // So that a crowd of waiters does not delay the holder's next sample.
  for (const Waiter& waiter : waiters) {
    if (waiter.since <= newest_waiter_) continue;
    if (budget-- == 0) break;
    newest_waiter_ = waiter.since;
    const auto frames = reader_.frames.raw_frames(reinterpret_cast<uintptr_t>(waiter.thread_state));
    if (!frames || !g_events.still_waits(waiter)) continue;
    if (const auto place = table_.place_of(*frames, reader_.frames)) {
      records_.add({waiter.since, waiter.tid, place->stack, 0, 0, kWaiter});
    }
  }
}

}  // namespace gilmon
