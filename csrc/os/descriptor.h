// A file descriptor that the program may close, and reuse for a file of its own, at any time.
//
// Our threads cannot have a descriptor table of their own instead: a heap profiler's malloc hook
// runs on them too, and uses the program's descriptors there.
#pragma once

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

namespace gilmon {

class Descriptor {
 public:
  Descriptor() = default;
  ~Descriptor() { reset(); }
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;

  // Takes over `number`, unless it is negative.
  void reset(int number = -1) {
    if (get() >= 0) close(number_);
    number_ = number;
    // Where the program has closed a standard stream, what it prints must not end up in our file.
    if (number >= 0 && number <= STDERR_FILENO) {
      number_ = fcntl(number, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
      close(number);
    }
    if (number_ >= 0) fstat(number_, &identity_);
  }

  // Negative if it is no longer ours.
  int get() {
    struct stat now{};
    if (number_ >= 0 && (fstat(number_, &now) != 0 || now.st_dev != identity_.st_dev ||
                         now.st_ino != identity_.st_ino)) {
      number_ = -1;
    }
    return number_;
  }

 private:
  int number_ = -1;
  struct stat identity_{};
};

}  // namespace gilmon
