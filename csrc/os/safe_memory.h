// Reads of an address space that fail instead of faulting.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "os/descriptor.h"
#include "os/target.h"

namespace gilmon {

inline uintptr_t address_of(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// Safe in a signal handler. Returns how many bytes could be read.
size_t kernel_read(uintptr_t address, void* out, size_t size);
bool kernel_reads_work();

// For one thread. Goes through a pipe where a sandbox forbids process_vm_readv.
class SafeMemory {
 public:
  explicit SafeMemory(const Target& whose = {}) : target(whose), use_pipe_(!kernel_reads_work()) {}

  const Target target;

  size_t read_some(uintptr_t address, void* out, size_t size);

  // Served from a small cache until forget(), since walks read many neighbouring words.
  bool read(uintptr_t address, void* out, size_t size);
  template <typename Value>
  bool read(uintptr_t address, Value& out) {
    return read(address, &out, sizeof out);  // NOLINT(bugprone-sizeof-expression)
  }
  void forget() {
    for (Block& block : blocks_) block.address = 0;
  }

 private:
  static constexpr size_t kBlockSize = 1024;
  struct Block {
    uintptr_t address = 0;
    char bytes[kBlockSize];
  };
  size_t pipe_read(uintptr_t address, char* out, size_t size);

  bool use_pipe_;
  Descriptor pipe_in_;
  Descriptor pipe_out_;
  std::array<Block, 32> blocks_;
};

}  // namespace gilmon
