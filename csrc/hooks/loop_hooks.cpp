#include "hooks/loop_hooks.h"

#include <sys/epoll.h>
#include <sys/socket.h>

#include <thread>

#include "hooks/got.h"

namespace gilmon {

LoopLog g_loops;

namespace {

std::atomic<uintptr_t> g_run_once{0};
// Frames can be freed once the recording has ended, so its end waits for these.
std::atomic<int> g_reading_frames{0};
// The kernel may put a wake-up off by up to this part of the timeout, to save power.
constexpr int64_t kPartsOfSlack = 200;

LoopThread* find_loop(uint32_t tid) {
  for (LoopThread& loop : g_loops.threads) {
    if (loop.tid.load(std::memory_order_relaxed) == tid) return &loop;
  }
  return nullptr;
}

LoopThread* claim_loop(uint32_t tid) {
  if (LoopThread* known = find_loop(tid)) return known;
  for (LoopThread& loop : g_loops.threads) {
    uint32_t nobody = 0;
    if (!loop.tid.compare_exchange_strong(nobody, tid)) continue;
    loop.began = ticks();
    loop.first_listened = loop.turns = 0;
    return &loop;
  }
  return nullptr;
}

// Null if this poll is no loop's. A database driver, say, may poll inside one of its callbacks.
LoopThread* polling_loop(int descriptor, bool is_asyncio) {
  const void* state = nullptr;
  std::array<RawFrame, 3> frames{};
  ++g_reading_frames;
  if (g_loops.recording) {
    state = kCPython.own_thread_state();
    frames = own_frames(state);
  }
  --g_reading_frames;
  // asyncio's are select(), _run_once() and run_forever(). uvloop has none of its own.
  const RawFrame base = is_asyncio ? RawFrame{frames[2].code} : frames[0];
  if (base.code == 0 || (is_asyncio && frames[1].code != g_run_once)) {
    // nest_asyncio, for one, replaces those methods while the loop runs.
    LoopThread* known = find_loop(current_tid());
    const bool goes_on = known != nullptr && known->turn != LoopThread::kOutside;
    return goes_on && known->descriptor == descriptor ? known : nullptr;
  }
  LoopThread* loop = claim_loop(current_tid());
  if (loop == nullptr) return nullptr;
  loop->thread_state.store(reinterpret_cast<uintptr_t>(state), std::memory_order_relaxed);
  loop->descriptor.store(descriptor, std::memory_order_relaxed);
  loop->base_code.store(base.code, std::memory_order_relaxed);
  loop->base_instruction.store(base.instruction, std::memory_order_relaxed);
  return loop;
}

void end_turn(LoopThread& loop, int64_t now_ns) {
  const uint64_t began = loop.turn.load(std::memory_order_relaxed);
  const int64_t late_ns = loop.late_ns.load(std::memory_order_relaxed);
  if (began > LoopThread::kPolling && now_ns - loop.turn_began_ns + late_ns >= kFreezeNs) {
    g_loops.long_turns.push_if(g_loops.recording, {began, ticks(), late_ns, loop.tid});
  }
  loop.turn.store(LoopThread::kPolling, std::memory_order_release);
}

void begin_turn(LoopThread& loop, int64_t polled_ns, int timeout_ms) {
  const int64_t now_ns = monotonic_ns(), timeout_ns = timeout_ms * kMillisecond;
  const int64_t overrun_ns = now_ns - polled_ns - timeout_ns - timeout_ns / kPartsOfSlack;
  loop.late_ns.store(timeout_ms < 0 ? 0 : std::max<int64_t>(overrun_ns, 0),
                     std::memory_order_relaxed);
  loop.turn_began_ns.store(now_ns, std::memory_order_relaxed);
  loop.turns.fetch_add(1, std::memory_order_relaxed);
  loop.turn = ticks();
  if (g_loops.wake_on_turn && g_loops.wake_on_turn.exchange(false)) g_events.wait_wakeup.send();
}

// Not noexcept: the poll is a cancellation point, so a forced unwind may pass through.
template <std::atomic<void*>& Next, bool IsAsyncio, typename... Mask>
int on_poll(int descriptor, epoll_event* events, int most, int timeout_ms, Mask... mask) {
  const auto next = reinterpret_cast<int (*)(int, epoll_event*, int, int, Mask...)>(Next.load());
  LoopThread* loop = g_loops.recording ? polling_loop(descriptor, IsAsyncio) : nullptr;
  if (loop == nullptr) return next(descriptor, events, most, timeout_ms, mask...);
  const int64_t polled_ns = monotonic_ns();
  end_turn(*loop, polled_ns);
  const int result = next(descriptor, events, most, timeout_ms, mask...);
  // Another recording may have begun meanwhile, and have given the place away.
  if (loop->tid == current_tid()) begin_turn(*loop, polled_ns, timeout_ms);
  return result;
}

// What a server does before it listens keeps no request waiting.
template <std::atomic<void*>& Next>
int on_listen(int socket, int backlog) {
  LoopThread* loop = g_loops.recording ? find_loop(current_tid()) : nullptr;
  if (loop != nullptr && loop->turn > LoopThread::kPolling && loop->first_listened == 0) {
    loop->first_listened = ticks();
  }
  return reinterpret_cast<int (*)(int, int)>(Next.load())(socket, backlog);
}

template <typename Function>
void* address(Function* function) {
  return reinterpret_cast<void*>(function);
}

std::atomic<void*> g_next_poll{nullptr}, g_next_listen{nullptr};
std::atomic<void*> g_next_uv_poll{nullptr}, g_next_uv_masked{nullptr}, g_next_uv_listen{nullptr};

ImportPatch g_poll_patch("epoll_wait", address(on_poll<g_next_poll, true>), address(epoll_wait),
                         &g_next_poll);
ImportPatch g_listen_patch("listen", address(on_listen<g_next_listen>), address(listen),
                           &g_next_listen);
std::array<ImportPatch, 3> g_uvloop_patches{{
    {"epoll_pwait", address(on_poll<g_next_uv_masked, false, const sigset_t*>),
     address(epoll_pwait), &g_next_uv_masked},
    {"epoll_wait", address(on_poll<g_next_uv_poll, false>), address(epoll_wait), &g_next_uv_poll},
    {"listen", address(on_listen<g_next_uv_listen>), address(listen), &g_next_uv_listen},
}};

}  // namespace

void watch_asyncio(const void* in_select, const void* in_socket, const void* run_once) {
  g_run_once = reinterpret_cast<uintptr_t>(run_once);
  g_poll_patch.install(in_select);
  g_listen_patch.install_if_imported(in_socket);
}

void watch_uvloop(const void* in_uvloop) {
  for (ImportPatch& patch : g_uvloop_patches) patch.install_if_imported(in_uvloop);
}

void remove_loop_hooks() {
  g_loops.recording = false;
  while (g_reading_frames != 0) std::this_thread::yield();
  g_poll_patch.remove();
  g_listen_patch.remove();
  for (ImportPatch& patch : g_uvloop_patches) patch.remove();
}

void reset_loop_hooks_after_fork() {
  g_loops.recording = false;
  g_reading_frames = 0;
  g_loops.long_turns.unlock_after_fork();
}

void forget_loops() {
  for (LoopThread& loop : g_loops.threads) {
    loop.turn = LoopThread::kOutside;
    loop.tid = 0;
  }
}

}  // namespace gilmon
