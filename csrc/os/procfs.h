// What the kernel tells a process about its own threads.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "os/descriptor.h"

namespace gilmon {

// Empty if the file cannot be read.
std::string read_file(const std::string& path);
std::string read_thread_file(uint32_t tid, const char* name);
std::vector<uint32_t> thread_ids();

// For the sampler. A holder may be stuck in growing the descriptor table, and then any open() that
// needs a new slot is stuck with it. This keeps a slot, by keeping the last file open.
class FileReader {
 public:
  FileReader() { read("/proc/self/statm"); }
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
std::optional<SchedulerTimes> scheduler_times(uint32_t tid);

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
