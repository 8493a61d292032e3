#include "output/spool.h"

#include <sys/statvfs.h>

#include <system_error>
#include <utility>

#include "output/record_queue.h"
#include "worker.h"

namespace gilmon {
namespace {

constexpr std::string_view kMagic{"GILMON\x02\x00", 8};  // Ends in the format version.
constexpr size_t kMaxUnwritten = 8 << 20;
constexpr uint64_t kLookAtDiskEvery = 16 << 20;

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

Spool::Spool(const std::string& path, const std::string& preamble, Limit limit, Rescue rescue)
    : file_(path, std::move(rescue)), opening_(spool_opening(preamble)), limit_(limit) {
  begin();
  if (const int error = file_.write(unwritten_)) {
    throw std::system_error(error, std::generic_category(), path);
  }
}

void Spool::begin() {
  unwritten_ = opening_;
  size_ = opening_.size();
  has_ended_ = false;
}

Outlet::Room Spool::make_room(size_t bytes) {
  const bool is_full = size_ + bytes > limit_.bytes;
  if (!limit_.rolls && !has_ended_ && (is_full || is_disk_nearly_full(bytes))) {
    end(is_full ? "had reached its limit of " + std::to_string(limit_.bytes >> 20) + " MiB"
                : "would soon have filled the disk");
  }
  if (has_ended_) return Room::kNone;
  if (!unwritten_.empty() && (is_full || unwritten_.size() + bytes > kMaxUnwritten)) {
    return Room::kNone;
  }
  if (!is_full) return Room::kEnough;
  if (!look_after(true)) file_.retire();
  begin();
  return Room::kInNewFile;
}

// The trace needs room too, and so do the program's own files.
bool Spool::is_disk_nearly_full(size_t bytes) const {
  struct statvfs disk{};
  if ((size_ + bytes) / kLookAtDiskEvery == size_ / kLookAtDiskEvery) return false;
  return statvfs(file_.path().c_str(), &disk) == 0 && disk.f_blocks != 0 &&
         disk.f_bavail * disk.f_frsize < 2 * size_;
}

void Spool::end(const std::string& why) {
  const std::string message = "The recording ends early, because it " + why +
                              ". For a job this long, use `gilmon.monitor`.";
  const std::string notes =
      Note("notice").text("kind", "incomplete").text("message", message).line() +
      Note("full").line();
  std::string chunk;
  append_chunk(chunk, kNotes, notes.data(), notes.size());
  append(chunk);
  has_ended_ = true;
  print_to_stderr("gilmon: " + message + "\n");
}

void Spool::append(std::string_view chunks) {
  if (has_ended_) return;
  unwritten_ += chunks;
  size_ += chunks.size();
  const int error = file_.write(unwritten_);
  if (error == 0 || std::exchange(has_warned_, true)) return;
  print_to_stderr("gilmon: cannot write " + file_.path() + " (" +
                  std::generic_category().message(error) +
                  "); the program goes on, and so will the recording when it can.\n");
}

bool Spool::look_after(bool is_urgent) {
  const bool has_lost_all = file_.follow(is_urgent);
  if (has_lost_all) begin();
  if (!unwritten_.empty()) file_.write(unwritten_);
  return has_lost_all;
}

}  // namespace gilmon
