// What the kernel says of the threads of a process.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "os/descriptor.h"
#include "os/target.h"

namespace gilmon {

// Empty if the file cannot be read.
std::string read_file(const std::string& path);
std::string read_thread_file(uint32_t tid, const char* name, const Target& target = {});
std::vector<uint32_t> thread_ids(const Target& target = {});
bool thread_exists(uint32_t tid, const Target& target);
// True also for a process that has not been reaped yet.
bool has_ended(pid_t process);

// A thread in a container knows itself by one id, and we know it by another.
class ThreadIds {
 public:
  explicit ThreadIds(const Target& target) : target_(target) {}
  // Zero if there is no such thread.
  uint32_t outer(uint32_t inner);

 private:
  Target target_;
  std::map<uint32_t, uint32_t> by_inner_;
};

// For the sampler. A holder may be stuck in growing the descriptor table, and then any open() that
// needs a new slot is stuck with it. This keeps a slot, by keeping the last file open.
class FileReader {
 public:
  explicit FileReader(const Target& whose = {}) : target(whose) { read("/proc/self/statm"); }
  const Target target;
  std::string read(const std::string& path);
  std::string read(uint32_t tid, const char* name);

 private:
  Descriptor file_;
  std::string path_;
};

// The number after `key` in a `status` file.
uint64_t status_field(const std::string& status, const char* key, int base);

struct SchedulerTimes {
  uint64_t cpu_ns;
  uint64_t run_queue_ns;
};
std::optional<SchedulerTimes> scheduler_times(const std::string& schedstat);
inline std::optional<SchedulerTimes> scheduler_times(uint32_t tid, const Target& target = {}) {
  return scheduler_times(read_thread_file(tid, "schedstat", target));
}

struct BlockedState {
  long syscall;  // Negative if the thread is blocked outside any, as in a page fault.
  uintptr_t first_argument;
  uintptr_t stack_pointer;
  uintptr_t program_counter;  // Zero where the kernel does not say.
  bool operator==(const BlockedState& other) const {
    return stack_pointer == other.stack_pointer && program_counter == other.program_counter;
  }
};

// Tells whether a thread is off the CPU of its own accord, without disturbing it.
class ThreadStateReader {
 public:
  explicit ThreadStateReader(FileReader& files) : files_(files) {}
  static bool can_see_syscalls();
  std::optional<BlockedState> blocked_state(uint32_t tid);
  // The page faults for which it has had to wait for a disk.
  uint64_t major_faults(uint32_t tid);

 private:
  FileReader& files_;
  bool sees_syscalls_ = can_see_syscalls();
};

std::string syscall_name(long number);
// Whether it is up to some other thread, process or device when the call ends, as it is not for a
// sleep or for a file's I/O.
bool waits_for_a_peer(const BlockedState& state);

}  // namespace gilmon
