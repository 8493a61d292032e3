// Native threads that call back into Python: one that its caller waits for, and one that nobody
// does.
#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <thread>

namespace {

std::atomic<bool> g_ticking{false};
std::thread* g_ticker = nullptr;

}  // namespace

extern "C" {

void decode(void (*read)(), int reads) {
  std::thread([&] {
    for (int i = 0; i < reads; ++i) {
      read();
      usleep(300);
    }
  }).join();
}

void start_ticking(void (*tick)()) {
  g_ticking = true;
  g_ticker = new std::thread([tick] {
    pthread_setname_np(pthread_self(), "ticker");
    for (; g_ticking; usleep(2000)) tick();
  });
}

void stop_ticking() {
  g_ticking = false;
  g_ticker->join();
}
}
