#include "hooks/lock_hooks.h"

#include <dlfcn.h>
#include <sched.h>
#include <semaphore.h>

#include <thread>

#include "hooks/block_log.h"
#include "hooks/got.h"
#include "hooks/parking.h"
#include "hooks/post_table.h"

namespace gilmon {
namespace {

PostTable g_posts;
std::atomic<const Interpreter*> g_interpreter{nullptr};
// Frames can be freed once the recording has ended, so its end waits for these.
std::atomic<int> g_reading_frames{0};
std::atomic<bool> g_follows_pauses{false};

// One call that may block. Its destructor also runs when the thread is cancelled in that call.
class Blocking {
 public:
  Blocking(sem_t* semaphore, bool is_timed) {
    const int saved_errno = errno;
    thread_.semaphore = semaphore;
    thread_.tid = current_tid();
    thread_.since = ticks();
    entry_ = g_posts.watch(semaphore);
    Awaited awaited;
    ++g_reading_frames;
    if (const Interpreter* interpreter = g_interpreter) {
      thread_.thread_state = interpreter->own_thread_state();
      thread_.fingerprint = interpreter->fingerprint(thread_.thread_state);
      if (g_follows_pauses && interpreter->awaited != nullptr) {
        awaited = interpreter->awaited(thread_.thread_state, semaphore, is_timed);
      }
    }
    --g_reading_frames;
    if (awaited.kind != kNoPause)
      pause_ = g_pauses.enter(thread_.tid, thread_.thread_state, awaited);
    thread_.slot = g_blocks.enter(thread_);
    if (parking::g_is_on.load(std::memory_order_relaxed)) parking::note_block_began(thread_.tid);
    errno = saved_errno;
  }
  Blocking(const Blocking&) = delete;
  Blocking& operator=(const Blocking&) = delete;

  ~Blocking() {
    const int saved_errno = errno;
    const uint64_t now = std::max(ticks(), thread_.since);
    PostTable::Post post;
    if (entry_ != nullptr) {
      // Nobody can release a lock again before we have returned with it, so the last post is ours.
      if (succeeded) post = entry_->latest(thread_.since, now);
      g_posts.unwatch(thread_.semaphore, *entry_);
    }
    if (post.tid != 0) {
      g_blocks.wakers[post.tid % g_blocks.wakers.size()].store(post.tid, std::memory_order_relaxed);
    }
    if (parking::g_is_on.load(std::memory_order_relaxed)) {
      parking::note_block_ended(thread_.fingerprint, post.tid);
    }
    const uint32_t stack = g_blocks.leave(thread_.slot, thread_.fingerprint);
    const bool was_free = succeeded && post.tid == 0 && now - thread_.since < kBriefTicks;
    if (!g_pauses.leave(pause_, post) && !was_free) {
      const auto lag = static_cast<uint32_t>(std::min<uint64_t>(post.ticks_ago, UINT32_MAX));
      g_blocks.record({now, thread_.since, thread_.tid, post.tid, stack, lag});
    }
    errno = saved_errno;
  }

  bool succeeded = false;

 private:
  static constexpr uint64_t kBriefTicks = 1 << 18;
  BlockedThread thread_{};
  PostTable::Entry* entry_ = nullptr;
  size_t pause_ = PauseLog::kNoSlot;
};

// Not noexcept: the wait is a cancellation point, so a forced unwind may pass through.
template <std::atomic<void*>& Next, typename... Deadline>
int on_wait(sem_t* semaphore, Deadline... deadline) {
  const auto next = reinterpret_cast<int (*)(sem_t*, Deadline...)>(Next.load());
  if (!g_blocks.recording && !g_follows_pauses) return next(semaphore, deadline...);
  Blocking blocking(semaphore, sizeof...(deadline) != 0);
  const int result = next(semaphore, deadline...);
  blocking.succeeded = result == 0;
  return result;
}

std::atomic<void*> g_next_wait{nullptr}, g_next_timedwait{nullptr}, g_next_clockwait{nullptr};
std::atomic<void*> g_next_post{nullptr}, g_next_yield{nullptr};

int post(sem_t* semaphore) {
  return reinterpret_cast<int (*)(sem_t*)>(g_next_post.load(std::memory_order_relaxed))(semaphore);
}

// Apart, so that the usual path saves no registers.
__attribute__((noinline)) int note_and_post(sem_t* semaphore) {
  g_posts.note_post(semaphore);
  return post(semaphore);
}

int on_post(sem_t* semaphore) {
  return g_posts.may_be_awaited(semaphore) ? note_and_post(semaphore) : post(semaphore);
}

__attribute__((noinline)) size_t begin_spin() {
  const void* thread_state = nullptr;
  Awaited awaited;
  ++g_reading_frames;
  const Interpreter* interpreter = g_interpreter;
  if (interpreter != nullptr && interpreter->awaited != nullptr && g_follows_pauses) {
    thread_state = interpreter->own_thread_state();
    awaited = interpreter->awaited(thread_state, nullptr, false);
  }
  --g_reading_frames;
  if (awaited.kind == kNoPause) return PauseLog::kNoSlot;
  const auto below_the_caller = reinterpret_cast<uintptr_t>(__builtin_frame_address(0));
  return g_pauses.enter(current_tid(), thread_state, {awaited.kind, below_the_caller, true});
}

// The call does not say which lock it spins on, but its caller needs that address afterwards. So it
// is on the stack once the registers that a call must preserve have been put there.
int on_yield() {
  __builtin_unwind_init();
  const int saved_errno = errno;
  const size_t slot = begin_spin();
  const int result = reinterpret_cast<int (*)()>(g_next_yield.load())();
  g_pauses.leave(slot, {});
  errno = saved_errno;
  return result;
}

template <typename Function>
void* address(Function* function) {
  return reinterpret_cast<void*>(function);
}

std::array<ImportPatch, 4> g_patches{{
    {"sem_post", address(on_post), address(sem_post), &g_next_post},
    {"sem_wait", address(on_wait<g_next_wait>), address(sem_wait), &g_next_wait},
    {"sem_timedwait", address(on_wait<g_next_timedwait, const timespec*>), address(sem_timedwait),
     &g_next_timedwait},
    // By name, because a wheel is built against a libc that lacks it.
    {"sem_clockwait", address(on_wait<g_next_clockwait, clockid_t, const timespec*>),
     dlsym(RTLD_DEFAULT, "sem_clockwait"), &g_next_clockwait},
}};
ImportPatch g_yield_patch("sched_yield", address(on_yield), address(sched_yield), &g_next_yield);

}  // namespace

void install_lock_hooks(const Interpreter& interpreter) {
  g_interpreter = &interpreter;
  for (ImportPatch& patch : g_patches) patch.install_if_imported(interpreter.address_in_module);
  if (interpreter.awaited == nullptr) return;
  g_yield_patch.install_if_imported(interpreter.address_in_module);
  g_follows_pauses = true;
}

void fingerprint_own_frames(BlockedThread& thread) {
  ++g_reading_frames;
  if (const Interpreter* interpreter = g_interpreter) {
    thread.thread_state = interpreter->own_thread_state();
    thread.fingerprint = interpreter->fingerprint(thread.thread_state);
  }
  --g_reading_frames;
}

bool follows_pauses() { return g_follows_pauses; }
void stop_following_pauses() { g_follows_pauses = false; }

void remove_lock_hooks() {
  g_blocks.recording = g_pauses.recording = g_follows_pauses = false;
  g_interpreter = nullptr;
  while (g_reading_frames != 0) std::this_thread::yield();
  for (ImportPatch& patch : g_patches) patch.remove();
  g_yield_patch.remove();
}

void reset_lock_hooks_after_fork() {
  g_reading_frames = 0;
  g_follows_pauses = false;
  g_blocks.clear_after_fork();
  g_pauses.clear_after_fork();
  g_posts.clear();
}

}  // namespace gilmon
