#include "sample/cpu_timer.h"

#include <signal.h>
#include <sys/utsname.h>
#include <ucontext.h>

#include "hooks/event_log.h"
#include "os/procfs.h"

namespace gilmon {
namespace {

enum Slot { kIdle, kWanted, kFilling, kReady };
std::atomic<Slot> g_slot{kIdle};
CpuSnapshot g_snapshot;
std::atomic<uint32_t> g_wanted_tid{0};
std::atomic<uintptr_t> g_wanted_state{0};

void read_registers(const mcontext_t& machine, StackSnapshot& stack) {
#if defined(__x86_64__)
  stack.program_counter = static_cast<uintptr_t>(machine.gregs[REG_RIP]);
  stack.stack_pointer = static_cast<uintptr_t>(machine.gregs[REG_RSP]);
  stack.frame_pointer = static_cast<uintptr_t>(machine.gregs[REG_RBP]);
#else
  stack.program_counter = machine.pc;
  stack.stack_pointer = machine.sp;
  stack.frame_pointer = machine.regs[29];
  stack.link_register = machine.regs[30];
#endif
}

// Only copies. Unwinding here could need a lock that the interrupted code holds.
void on_timer(int, siginfo_t* info, void* context) {
  Slot wanted = kWanted;
  if (info->si_code != SI_TIMER || !g_slot.compare_exchange_strong(wanted, kFilling)) return;
  const Hold hold = g_events.hold();
  const uintptr_t state = g_wanted_state;
  const uint32_t tid = state != 0 ? g_wanted_tid.load() : hold.since != 0 ? hold.tid : 0;
  if (tid != current_tid()) {
    g_slot = kIdle;
    return;
  }
  const int saved_errno = errno;
  g_snapshot.ticks = ticks();
  g_snapshot.tid = tid;
  g_snapshot.frame = innermost_frame(state);
  StackSnapshot& stack = g_snapshot.stack;
  read_registers(static_cast<ucontext_t*>(context)->uc_mcontext, stack);
  stack.size = kernel_read(stack.stack_pointer, stack.bytes, sizeof stack.bytes);
  g_slot = kReady;
  errno = saved_errno;
}

// Ignored by default, so one that arrives after the program has reset its handlers, or after we
// have gone, does nothing; a real-time signal would kill it. And the kernel sends it to no program
// that has not asked, so having a handler for it interrupts nothing.
constexpr int kSignal = SIGURG;

struct sigaction current_action() {
  struct sigaction action{};
  sigaction(kSignal, nullptr, &action);
  return action;
}

bool handler_is_ours() { return current_action().sa_sigaction == on_timer; }

}  // namespace

const char* CpuTimer::obstacle() {
  if (!kernel_reads_work()) return "process_vm_readv is forbidden here";
  // From these versions on, CPU timers fire as task work (CONFIG_POSIX_CPU_TIMERS_TASK_WORK).
#if defined(__x86_64__)
  constexpr std::pair<long, long> kFirstSafe{5, 10};
#else
  constexpr std::pair<long, long> kFirstSafe{5, 17};
#endif
  utsname system{};
  uname(&system);
  char* rest = nullptr;
  const long major = std::strtol(system.release, &rest, 10);
  if (std::pair{major, std::strtol(rest + 1, nullptr, 10)} < kFirstSafe) {
    return "this kernel's CPU timers can interrupt system calls";
  }
  if (current_action().sa_handler != SIG_DFL && !handler_is_ours())
    return "the program uses SIGURG";
  return nullptr;
}

// Done once, with the GIL held: from the sampler it could race with the program's signal.signal().
void CpuTimer::install_handler() {
  if (obstacle() != nullptr) return;
  struct sigaction action{};
  action.sa_sigaction = on_timer;
  action.sa_flags = SA_SIGINFO | SA_RESTART | SA_ONSTACK;
  sigfillset(&action.sa_mask);
  g_slot = kIdle;
  sigaction(kSignal, &action, nullptr);
}

void CpuTimer::remove_handler() {
  if (!handler_is_ours()) return;
  struct sigaction action{};
  action.sa_handler = SIG_DFL;
  sigaction(kSignal, &action, nullptr);
}

// On a thread that blocks it, the signal would stay pending and later end a sigwait or ppoll.
bool CpuTimer::thread_accepts_signal(uint32_t tid, int64_t now) {
  if (now - accepts_read_ns_ > 100 * kMillisecond) {
    accepts_.clear();
    accepts_read_ns_ = now;
  }
  const auto [entry, is_new] = accepts_.try_emplace(tid);
  if (is_new) {
    const uint64_t blocked = status_field(files_.read(tid, "status"), "SigBlk:", 16);
    entry->second = (blocked >> (kSignal - 1) & 1) == 0;
  }
  return entry->second;
}

uint32_t CpuTimer::pending_tid() const { return g_slot == kIdle ? 0 : timer_tid_; }

void CpuTimer::request(uint32_t tid, uintptr_t thread_state) {
  if (tid != timer_tid_) cancel();
  const int64_t now = monotonic_ns();
  if (g_slot != kIdle || !handler_is_ours() || !thread_accepts_signal(tid, now)) return;
  if (timer_tid_ == 0) {
    sigevent event{};
    event.sigev_notify = SIGEV_THREAD_ID;
    event.sigev_signo = kSignal;
#ifdef sigev_notify_thread_id
    event.sigev_notify_thread_id = static_cast<pid_t>(tid);
#else
    event._sigev_un._tid = static_cast<pid_t>(tid);
#endif
    if (timer_create(cpu_clock_of(tid), &event, &timer_) != 0) return;
    timer_tid_ = tid;
  }
  g_wanted_tid = tid;
  g_wanted_state = thread_state;
  g_slot = kWanted;
  const itimerspec soon{{0, 0}, {0, 20 * kMicrosecond}};
  if (timer_settime(timer_, 0, &soon, nullptr) != 0) cancel();
}

const CpuSnapshot* CpuTimer::take() {
  Slot ready = kReady;
  return g_slot.compare_exchange_strong(ready, kIdle) ? &g_snapshot : nullptr;
}

void CpuTimer::cancel() {
  if (timer_tid_ != 0) timer_delete(timer_);
  timer_tid_ = 0;
  Slot wanted = kWanted;
  g_slot.compare_exchange_strong(wanted, kIdle);
}

}  // namespace gilmon
