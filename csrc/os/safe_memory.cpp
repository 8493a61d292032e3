#include "os/safe_memory.h"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "os/clock.h"

namespace gilmon {

// Raw system calls throughout: a sanitizer's wrappers would object to the stale addresses that
// these reads exist to survive.
size_t kernel_read(uintptr_t address, void* out, size_t size) {
  const iovec local{out, size};
  const iovec remote{reinterpret_cast<void*>(address), size};
  const long count = syscall(SYS_process_vm_readv, current_tid(), &local, 1, &remote, 1, 0);
  return count < 0 ? 0 : static_cast<size_t>(count);
}

bool kernel_reads_work() {
  const char source = 1;
  char copy = 0;
  return kernel_read(reinterpret_cast<uintptr_t>(&source), &copy, 1) == 1;
}

size_t SafeMemory::pipe_read(uintptr_t address, char* out, size_t size) {
  int ends[2] = {pipe_out_.get(), pipe_in_.get()};
  if (ends[0] < 0 || ends[1] < 0) {
    if (pipe2(ends, O_CLOEXEC | O_NONBLOCK) != 0) return 0;
    pipe_out_.reset(ends[0]);
    pipe_in_.reset(ends[1]);
    ends[0] = pipe_out_.get();
    ends[1] = pipe_in_.get();
  }
  constexpr size_t kPage = 4096;
  size_t done = 0;
  while (done < size) {
    const size_t piece = std::min(size - done, kPage - (address + done) % kPage);
    const long count = syscall(SYS_write, ends[1], address + done, piece);
    if (count <= 0 || ::read(ends[0], out + done, static_cast<size_t>(count)) != count) break;
    done += static_cast<size_t>(count);
  }
  return done;
}

size_t SafeMemory::read_some(uintptr_t address, void* out, size_t size) {
  if (target.is_other()) {
    const ssize_t count = pread(target.memory, out, size, static_cast<off_t>(address));
    return count < 0 ? 0 : static_cast<size_t>(count);
  }
  return use_pipe_ ? pipe_read(address, static_cast<char*>(out), size)
                   : kernel_read(address, out, size);
}

bool SafeMemory::read(uintptr_t address, void* out, size_t size) {
  if (size > kBlockSize) return read_some(address, out, size) == size;
  auto* target = static_cast<char*>(out);
  while (size != 0) {
    const uintptr_t start = address / kBlockSize * kBlockSize;
    if (start == 0) return false;
    Block& block = blocks_[start / kBlockSize % blocks_.size()];
    if (block.address != start) {
      block.address = read_some(start, block.bytes, kBlockSize) == kBlockSize ? start : 0;
      if (block.address == 0) return false;
    }
    const size_t piece = std::min(size, start + kBlockSize - address);
    std::memcpy(target, block.bytes + (address - start), piece);
    target += piece;
    address += piece;
    size -= piece;
  }
  return true;
}

}  // namespace gilmon
