// Native code of the kind that stalls a program, for the tests to call through ctypes.
#include <dlfcn.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <chrono>
#include <cstddef>
#include <stdexcept>
#include <thread>

namespace {

volatile int g_sink;

void spin_for(int microseconds) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::microseconds(microseconds);
  while (std::chrono::steady_clock::now() < end) {
    for (int i = 0; i < 2000; ++i) g_sink = i;
  }
}

// A local symbol, which only .symtab names.
__attribute__((noinline)) void hidden_nap(int microseconds) {
  volatile char locals[300] = {};
  usleep(microseconds);
  g_sink = locals[0];
}

}  // namespace

namespace engine {
template <typename Number>
__attribute__((noinline)) Number crunch(Number microseconds) {
  spin_for(microseconds);
  return g_sink;
}
}  // namespace engine

extern "C" {

void nap(int microseconds) {
  hidden_nap(microseconds);
  g_sink = 0;
}

void spin(int microseconds) { g_sink = engine::crunch(microseconds); }

// It is exported, so even this library's own calls of it go through the PLT.
__attribute__((noinline)) void next_to_nothing() { g_sink = 0; }

void call_through_plt(int millions) {
  for (long i = 0; i < millions * 1000000L; ++i) next_to_nothing();
}

// Alternates between the CPU and system calls that no SA_RESTART restarts.
int count_interruptions(int rounds) {
  int interrupted = 0;
  for (int i = 0; i < rounds; ++i) {
    spin_for(300);
    interrupted += usleep(50) != 0;
    interrupted += i % 8 == 0 && poll(nullptr, 0, 1) != 0;
  }
  return interrupted;
}

void throw_and_catch(int rounds) {
  for (int i = 0; i < rounds; ++i) {
    try {
      throw std::runtime_error("again");
    } catch (const std::exception&) {
      g_sink = i;
    }
  }
}

void load_and_unload(const char* path, int rounds) {
  for (int i = 0; i < rounds; ++i) {
    void* handle = dlopen(path, RTLD_NOW);
    reinterpret_cast<void (*)(int)>(dlsym(handle, "spin"))(100);
    dlclose(handle);
  }
}

// As autograd's threads do, this one takes the GIL with no Python thread behind it.
void call_from_native_thread(void (*callback)(), int rounds) {
  std::thread([=] {
    pthread_setname_np(pthread_self(), "made_by_cpp");
    for (int i = 0; i < rounds; ++i) callback();
  }).join();
}

void release_and_acquire(void* (*release)(), void (*acquire)(void*), int rounds) {
  for (int i = 0; i < rounds; ++i) acquire(release());
}

int errno_after_releasing(void* (*release)(), void (*acquire)(void*)) {
  errno = ENOTTY;
  acquire(release());
  return errno;
}

// What a container's seccomp profile does.
int forbid(int number) {
  sock_filter filter[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, static_cast<unsigned>(number), 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const sock_fprog program{4, filter};
  return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program);
}
int forbid_process_vm_readv() { return forbid(SYS_process_vm_readv); }
}
