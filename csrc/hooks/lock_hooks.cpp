#include "hooks/lock_hooks.h"

#include <dlfcn.h>
#include <semaphore.h>

#include <thread>

#include "hooks/block_log.h"
#include "hooks/got.h"
#include "hooks/post_table.h"

namespace gilmon {
namespace {

PostTable g_posts;
std::atomic<const Interpreter*> g_interpreter{nullptr};
// Frames can be freed once the recording has ended, so its end waits for these.
std::atomic<int> g_reading_frames{0};

// One call that may block. Its destructor also runs when the thread is cancelled in that call.
class Blocking {
 public:
  explicit Blocking(sem_t* semaphore) {
    const int saved_errno = errno;
    thread_.semaphore = semaphore;
    thread_.tid = current_tid();
    thread_.since = ticks();
    entry_ = g_posts.watch(semaphore);
    ++g_reading_frames;
    if (const Interpreter* interpreter = g_interpreter) {
      thread_.thread_state = interpreter->own_thread_state();
      thread_.fingerprint = interpreter->fingerprint(thread_.thread_state);
    }
    --g_reading_frames;
    thread_.slot = g_blocks.enter(thread_);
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
    const uint32_t stack = g_blocks.leave(thread_.slot, thread_.fingerprint);
    const bool was_free = succeeded && post.tid == 0 && now - thread_.since < kBriefTicks;
    if (!was_free) {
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
};

// Not noexcept: the wait is a cancellation point, so a forced unwind may pass through.
template <std::atomic<void*>& Next, typename... Deadline>
int on_wait(sem_t* semaphore, Deadline... deadline) {
  const auto next = reinterpret_cast<int (*)(sem_t*, Deadline...)>(Next.load());
  if (!g_blocks.recording) return next(semaphore, deadline...);
  Blocking blocking(semaphore);
  const int result = next(semaphore, deadline...);
  blocking.succeeded = result == 0;
  return result;
}

std::atomic<void*> g_next_wait{nullptr}, g_next_timedwait{nullptr}, g_next_clockwait{nullptr};
std::atomic<void*> g_next_post{nullptr};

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

}  // namespace

void install_lock_hooks(const Interpreter& interpreter) {
  g_interpreter = &interpreter;
  for (ImportPatch& patch : g_patches) patch.install_if_imported(interpreter.address_in_module);
}

void remove_lock_hooks() {
  g_blocks.recording = false;
  g_interpreter = nullptr;
  while (g_reading_frames != 0) std::this_thread::yield();
  for (ImportPatch& patch : g_patches) patch.remove();
}

void reset_lock_hooks_after_fork() {
  g_reading_frames = 0;
  g_blocks.clear_after_fork();
  g_posts.clear();
}

}  // namespace gilmon
