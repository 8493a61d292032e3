// A GIL and locks that work as CPython's do, in a library of their own whose GOT can be patched.
#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <time.h>

namespace {

pthread_mutex_t g_mutex = PTHREAD_MUTEX_INITIALIZER;
pthread_cond_t g_released = PTHREAD_COND_INITIALIZER;
pthread_cond_t g_acquired = PTHREAD_COND_INITIALIZER;
bool g_locked = false;

}  // namespace

extern "C" {

pthread_mutex_t* toy_mutex() { return &g_mutex; }

void toy_take() {
  pthread_mutex_lock(&g_mutex);
  while (g_locked) {
    timespec deadline{};
    clock_gettime(CLOCK_REALTIME, &deadline);
    deadline.tv_sec += (deadline.tv_nsec + 2000000) / 1000000000;
    deadline.tv_nsec = (deadline.tv_nsec + 2000000) % 1000000000;
    pthread_cond_timedwait(&g_released, &g_mutex, &deadline);
  }
  g_locked = true;
  pthread_cond_signal(&g_acquired);
  pthread_mutex_unlock(&g_mutex);
}

int toy_wait(sem_t* lock) { return sem_wait(lock); }
int toy_timedwait(sem_t* lock, const timespec* deadline) { return sem_timedwait(lock, deadline); }
int toy_yield() { return sched_yield(); }
int toy_post(sem_t* lock) { return sem_post(lock); }

void toy_drop() {
  pthread_mutex_lock(&g_mutex);
  g_locked = false;
  pthread_cond_signal(&g_released);
  pthread_mutex_unlock(&g_mutex);
}
}
