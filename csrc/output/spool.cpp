#include "output/spool.h"

#include <fcntl.h>
#include <unistd.h>

#include <cstdio>
#include <system_error>

#include "worker.h"

namespace gilmon {
namespace {

constexpr std::string_view kMagic{"GILMON\x02\x00", 8};  // Ends in the format version.
constexpr int kFlags = O_WRONLY | O_APPEND | O_CLOEXEC;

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

std::string spool_opening(const std::string& preamble) {
  std::string start(kMagic);
  append_chunk(start, kNotes, preamble.data(), preamble.size());
  return start;
}

Spool::Spool(std::string path, std::string preamble, uint64_t size_limit)
    : path_(std::move(path)), preamble_(std::move(preamble)), size_limit_(size_limit) {
  create();
}

void Spool::create() {
  const int number = open(path_.c_str(), kFlags | O_CREAT | O_EXCL, 0600);
  if (number < 0) throw std::system_error(errno, std::generic_category(), path_);
  file_.reset(number);
  const std::string start = spool_opening(preamble_);
  size_ = start.size();
  if (const int error = write_all(file_.get(), start)) {
    throw std::system_error(error, std::generic_category(), path_);
  }
}

void Spool::fail(int error) {
  failed_ = true;
  print_to_stderr("gilmon: cannot write " + path_ + " (" + std::generic_category().message(error) +
                  "); the recording ends here and the program goes on.\n");
}

void Spool::append(std::string_view chunks) {
  if (failed_) return;
  if (file_.get() < 0) file_.reset(open(path_.c_str(), kFlags));
  if (const int error = write_all(file_.get(), chunks)) fail(error);
  size_ += chunks.size();
}

bool Spool::rotate_for(size_t bytes) {
  if (failed_ || size_limit_ == 0 || size_ + bytes <= size_limit_) return false;
  std::rename(path_.c_str(), (path_ + ".old").c_str());
  try {
    create();
  } catch (const std::system_error& error) {
    fail(error.code().value());
  }
  return true;
}

bool Spool::is_wanted() {
  // Seldom, because a large job's every process asks this of one file server.
  const int64_t now = monotonic_ns();
  if (failed_ || now - looked_for_ns_ < kSecond) return !failed_;
  looked_for_ns_ = now;
  return access(path_.c_str(), F_OK) == 0 || errno != ENOENT;
}

}  // namespace gilmon
