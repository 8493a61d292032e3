// The system calls in which a thread is likely to spend time.
#include <sys/syscall.h>
#include <unistd.h>

#include "os/procfs.h"

namespace gilmon {

std::string syscall_name(long number) {
  struct Entry {
    long number;
    const char* name;
  };
#define GILMON_SYSCALL(name) \
  Entry { SYS_##name, #name }
  static constexpr Entry kEntries[] = {
      GILMON_SYSCALL(read),
      GILMON_SYSCALL(write),
      GILMON_SYSCALL(close),
      GILMON_SYSCALL(fstat),
      GILMON_SYSCALL(lseek),
      GILMON_SYSCALL(mmap),
      GILMON_SYSCALL(mprotect),
      GILMON_SYSCALL(munmap),
      GILMON_SYSCALL(brk),
      GILMON_SYSCALL(ioctl),
      GILMON_SYSCALL(pread64),
      GILMON_SYSCALL(pwrite64),
      GILMON_SYSCALL(readv),
      GILMON_SYSCALL(writev),
      GILMON_SYSCALL(sched_yield),
      GILMON_SYSCALL(mremap),
      GILMON_SYSCALL(msync),
      GILMON_SYSCALL(madvise),
      GILMON_SYSCALL(dup),
      GILMON_SYSCALL(dup3),
      GILMON_SYSCALL(nanosleep),
      GILMON_SYSCALL(sendfile),
      GILMON_SYSCALL(socket),
      GILMON_SYSCALL(connect),
      GILMON_SYSCALL(accept),
      GILMON_SYSCALL(accept4),
      GILMON_SYSCALL(sendto),
      GILMON_SYSCALL(recvfrom),
      GILMON_SYSCALL(sendmsg),
      GILMON_SYSCALL(recvmsg),
      GILMON_SYSCALL(shutdown),
      GILMON_SYSCALL(socketpair),
      GILMON_SYSCALL(clone),
      GILMON_SYSCALL(execve),
      GILMON_SYSCALL(wait4),
      GILMON_SYSCALL(waitid),
      GILMON_SYSCALL(fcntl),
      GILMON_SYSCALL(flock),
      GILMON_SYSCALL(fsync),
      GILMON_SYSCALL(fdatasync),
      GILMON_SYSCALL(truncate),
      GILMON_SYSCALL(ftruncate),
      GILMON_SYSCALL(fallocate),
      GILMON_SYSCALL(getdents64),
      GILMON_SYSCALL(mlock),
      GILMON_SYSCALL(munlock),
      GILMON_SYSCALL(sync),
      GILMON_SYSCALL(futex),
      GILMON_SYSCALL(clock_nanosleep),
      GILMON_SYSCALL(epoll_pwait),
      GILMON_SYSCALL(openat),
      GILMON_SYSCALL(mkdirat),
      GILMON_SYSCALL(newfstatat),
      GILMON_SYSCALL(unlinkat),
      GILMON_SYSCALL(renameat),
      GILMON_SYSCALL(readlinkat),
      GILMON_SYSCALL(faccessat),
      GILMON_SYSCALL(pselect6),
      GILMON_SYSCALL(ppoll),
      GILMON_SYSCALL(splice),
      GILMON_SYSCALL(pipe2),
      GILMON_SYSCALL(eventfd2),
      GILMON_SYSCALL(preadv),
      GILMON_SYSCALL(pwritev),
      GILMON_SYSCALL(getrandom),
      GILMON_SYSCALL(memfd_create),
      GILMON_SYSCALL(statfs),
      GILMON_SYSCALL(io_getevents),
      GILMON_SYSCALL(io_submit),
      GILMON_SYSCALL(semop),
      GILMON_SYSCALL(semtimedop),
      GILMON_SYSCALL(msgrcv),
      GILMON_SYSCALL(rt_sigtimedwait),
      GILMON_SYSCALL(restart_syscall),
#if defined(__x86_64__)
      GILMON_SYSCALL(open),
      GILMON_SYSCALL(stat),
      GILMON_SYSCALL(lstat),
      GILMON_SYSCALL(poll),
      GILMON_SYSCALL(access),
      GILMON_SYSCALL(pipe),
      GILMON_SYSCALL(select),
      GILMON_SYSCALL(dup2),
      GILMON_SYSCALL(pause),
      GILMON_SYSCALL(fork),
      GILMON_SYSCALL(vfork),
      GILMON_SYSCALL(rename),
      GILMON_SYSCALL(mkdir),
      GILMON_SYSCALL(unlink),
      GILMON_SYSCALL(readlink),
      GILMON_SYSCALL(epoll_wait),
#endif
  };
#undef GILMON_SYSCALL
  for (const Entry& entry : kEntries) {
    if (entry.number == number) return entry.name;
  }
  return number < 0 ? "" : "syscall_" + std::to_string(number);
}

bool waits_for_a_peer(const BlockedState& state) {
  const std::string name = syscall_name(state.syscall);
  const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  // With no descriptors it is a sleep, as time.sleep is on Python 3.10.
  if (has("select")) return state.first_argument != 0;
  if (has("read") || has("write")) {
    // A pipe or a socket has no path. fstat would tell too, but can hang on a network's files.
    const std::string link = "/proc/self/fd/" + std::to_string(state.first_argument);
    char first = '/';
    return readlink(link.c_str(), &first, 1) == 1 && first != '/';
  }
  return has("poll") || has("recv") || has("send") || has("accept") || has("futex") || has("ioctl");
}

}  // namespace gilmon
