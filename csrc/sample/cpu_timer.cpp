#include "sample/cpu_timer.h"

#include <signal.h>
#include <sys/utsname.h>
#include <ucontext.h>

#include "hooks/event_log.h"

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
void take_snapshot(const ucontext_t* context) {
  Slot wanted = kWanted;
  if (!g_slot.compare_exchange_strong(wanted, kFilling)) return;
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
  read_registers(context->uc_mcontext, stack);
  stack.size = kernel_read(stack.stack_pointer, stack.bytes, sizeof stack.bytes);
  g_slot = kReady;
  errno = saved_errno;
}

// This is the signal with which glibc tells threads of a setuid(). It keeps that one out of every
// set that a program blocks, waits for or handles, so the program cannot notice ours. Any other
// signal would stay pending on a thread that has just blocked it, and then end its sigwait().
// glibc's own handler ignores one from a timer, so a late one does no harm either.
constexpr int kSignal = 33;

// As the kernel has it. glibc's sigaction() refuses this signal.
struct Action {
  void (*handler)(int, siginfo_t*, void*);
  unsigned long flags;
  void (*restorer)();
  uint64_t mask;
};
Action g_glibcs_action{};

void on_signal(int number, siginfo_t* info, void* context) {
  if (info->si_code == SI_TIMER) {
    take_snapshot(static_cast<ucontext_t*>(context));
  } else {
    g_glibcs_action.handler(number, info, context);
  }
}

Action exchange_action(const Action* next) {
  Action previous{};
  syscall(SYS_rt_sigaction, kSignal, next, &previous, sizeof previous.mask);
  return previous;
}

bool handler_is_ours() { return exchange_action(nullptr).handler == on_signal; }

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
  // glibc installs its handler when the first thread starts.
  if ((exchange_action(nullptr).flags & SA_SIGINFO) == 0) return "libc has no signal to spare";
  return nullptr;
}

void CpuTimer::install_handler() {
  if (obstacle() != nullptr || handler_is_ours()) return;
  Action action = g_glibcs_action = exchange_action(nullptr);
  action.handler = on_signal;
  action.flags |= SA_RESTART | SA_ONSTACK;
  action.mask = ~uint64_t{0};
  g_slot = kIdle;
  exchange_action(&action);
}

void CpuTimer::remove_handler() {
  if (handler_is_ours()) exchange_action(&g_glibcs_action);
}

uint32_t CpuTimer::pending_tid() const { return g_slot == kIdle ? 0 : timer_tid_; }

void CpuTimer::request(uint32_t tid, uintptr_t thread_state) {
  if (tid != timer_tid_) cancel();
  if (g_slot != kIdle || !handler_is_ours()) return;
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
