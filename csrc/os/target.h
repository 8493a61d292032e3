// The process that is being looked at: this one, or another that runs the same build of Python.
#pragma once

#include <sys/types.h>

#include <cstdint>
#include <string>

namespace gilmon {

struct Target {
  pid_t pid = 0;  // Zero for this process.
  // How much higher its interpreter is mapped than ours, modulo 2^64.
  uintptr_t shift = 0;
  // Its /proc/PID/mem, open for reading. That stays with one program: after an exec or an exit,
  // and when the pid is used again, nothing more can be read.
  int memory = -1;
  // In a namespace, where its threads know themselves by other ids.
  bool is_nested = false;

  bool is_other() const { return pid != 0; }
  std::string path(const std::string& name) const {
    return "/proc/" + (is_other() ? std::to_string(pid) : "self") + "/" + name;
  }
  // Where it has what our interpreter has at `own`.
  template <typename Object>
  uintptr_t address_of(Object* own) const {
    return reinterpret_cast<uintptr_t>(own) + shift;
  }
};

}  // namespace gilmon
