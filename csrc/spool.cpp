#include "spool.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>
#include <system_error>

#include "worker.h"

namespace gilmon {
namespace {

constexpr std::string_view kMagic{"GILMON\x01\x00", 8};  // Ends in the format version.

int write_all(int descriptor, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t count = write(descriptor, bytes.data(), bytes.size());
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) return count < 0 ? errno : EIO;
    bytes.remove_prefix(static_cast<size_t>(count));
  }
  return 0;
}

}  // namespace

void append_chunk(std::string& out, ChunkKind kind, const void* data, size_t size) {
  if (size == 0) return;
  const uint32_t header[2] = {kind, static_cast<uint32_t>(size)};
  out.append(reinterpret_cast<const char*>(header), sizeof header);
  out.append(static_cast<const char*>(data), size);
}

Spool::Spool(std::string path, std::string preamble, uint64_t size_limit)
    : path_(std::move(path)), preamble_(std::move(preamble)), size_limit_(size_limit) {
  create();
}

Spool::~Spool() { close_file(); }

void Spool::create() {
  descriptor_ = open(path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_APPEND | O_CLOEXEC, 0600);
  if (descriptor_ < 0) throw std::system_error(errno, std::generic_category(), path_);
  struct stat status{};
  fstat(descriptor_, &status);
  device_ = status.st_dev;
  inode_ = status.st_ino;
  std::string start(kMagic);
  append_chunk(start, kNotes, preamble_.data(), preamble_.size());
  size_ = start.size();
  if (const int error = write_all(descriptor_, start)) {
    close_file();
    throw std::system_error(error, std::generic_category(), path_);
  }
}

// Where the descriptor table is shared, the program may have closed our number and reused it.
bool Spool::owns_descriptor() const {
  struct stat status{};
  return fstat(descriptor_, &status) == 0 && status.st_dev == device_ && status.st_ino == inode_;
}

void Spool::close_file() {
  if (owns_descriptor()) close(descriptor_);
  descriptor_ = -1;
}

void Spool::fail(int error) {
  failed_ = true;
  print_to_stderr("gilmon: cannot write " + path_ + " (" + std::generic_category().message(error) +
                  "); the recording ends here and the program goes on.\n");
}

void Spool::append(std::string_view chunks) {
  if (failed_) return;
  if (const int error = owns_descriptor() ? write_all(descriptor_, chunks) : EBADF) fail(error);
  size_ += chunks.size();
}

void Spool::rotate() {
  if (failed_) return;
  close_file();
  std::rename(path_.c_str(), (path_ + ".old").c_str());
  try {
    create();
  } catch (const std::system_error& error) {
    fail(error.code().value());
  }
}

bool Spool::is_wanted() const {
  return !failed_ && (access(path_.c_str(), F_OK) == 0 || errno != ENOENT);
}

}  // namespace gilmon
