// Walks a copy of a thread's stack, from its registers out to the innermost Python frame.
#pragma once

#include "unwind/modules.h"

namespace gilmon {

struct StackSnapshot {
  uintptr_t program_counter = 0;
  uintptr_t stack_pointer = 0;
  uintptr_t frame_pointer = 0;  // Zero where unknown, as for a blocked thread.
  uintptr_t link_register = 0;  // aarch64
  size_t size = 0;
  char bytes[32768];
};

struct NativeFrame {
  std::shared_ptr<const Module> module;
  uintptr_t function;
};

class Unwinder {
 public:
  Unwinder(SafeMemory& memory, FileReader& files) : memory_(memory), modules_(memory, files) {}

  // Innermost first. Where it would have to guess, it ends with `kUnknownCallers`.
  std::vector<NativeFrame> unwind(const StackSnapshot& stack);

  // The system call that has just returned to `program_counter`, or -1.
  long syscall_before(uintptr_t program_counter);

 private:
  struct Position {
    uintptr_t address, stack_pointer, frame_pointer, link_register;
  };
  enum class End { kComplete, kInGeneratedCode, kLost };
  End walk(const StackSnapshot& stack, Position& at, std::vector<NativeFrame>& frames);
  End walk_past_generated_code(const StackSnapshot& stack, uintptr_t from,
                               std::vector<NativeFrame>& frames);
  std::optional<UnwindRule> rule_at(Module& module, uintptr_t address);
  std::optional<uintptr_t> frame_size_from_prologue(const UnwindRule& rule);
  bool follows_call(uintptr_t return_address);

  SafeMemory& memory_;
  ModuleMap modules_;
  std::shared_ptr<Module> unknown_ =
      std::make_shared<Module>(Module{kUnknownCallers, 0, {}, 0, 0, false, {}, {}});
};

}  // namespace gilmon
