// Another tool that wants the same libc function: by LD_PRELOAD, or by patching the GOT as we do.
#include <dlfcn.h>
#include <pthread.h>

#include <atomic>

#include "hooks/got.h"

namespace {

using Signal = int (*)(pthread_cond_t*);
std::atomic<long> g_calls{0};
std::atomic<void*> g_next{nullptr};

int counting_signal(pthread_cond_t* condition) {
  ++g_calls;
  return reinterpret_cast<Signal>(g_next.load())(condition);
}

gilmon::ImportPatch g_patch("pthread_cond_signal", reinterpret_cast<void*>(&counting_signal),
                            dlsym(RTLD_DEFAULT, "pthread_cond_signal"), &g_next);

}  // namespace

extern "C" {

#ifdef PRELOAD
int pthread_cond_signal(pthread_cond_t* condition) noexcept {
  if (g_next == nullptr) g_next = dlsym(RTLD_NEXT, "pthread_cond_signal");
  return counting_signal(condition);
}
#endif

long calls() { return g_calls; }
void patch() { g_patch.install(dlsym(RTLD_DEFAULT, "PyEval_SaveThread")); }
void unpatch() { g_patch.remove(); }
void stop_forwarding() { g_next = dlsym(RTLD_DEFAULT, "pthread_cond_signal"); }
}
