// What the kernel tells a process about its own threads.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace gilmon {

// Empty if the file cannot be read.
std::string read_file(const std::string& path);
std::string read_thread_file(uint32_t tid, const char* name);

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
  static bool can_see_syscalls();
  std::optional<BlockedState> blocked_state(uint32_t tid);

 private:
  std::optional<bool> sees_syscalls_;
};

std::string syscall_name(long number);

}  // namespace gilmon
