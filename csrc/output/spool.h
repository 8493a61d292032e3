// One append-only spool file. docs/formats.md describes the layout.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "os/descriptor.h"

namespace gilmon {

// Only kEvents is in the order of the GIL's mutex. The records of any other kind carry their own
// times, and a reader skips a kind that it does not know.
enum ChunkKind : uint32_t {
  kNotes = 1,
  kEvents = 2,
  kSamples = 3,
  kMarks = 4,
  kHeartbeat = 5,
  kBlocks = 6,
  kPauses = 7
};

void append_chunk(std::string& out, ChunkKind kind, const void* data, size_t size);

// The bytes with which a spool begins.
std::string spool_opening(const std::string& preamble);

// Where a spool's chunks go.
class Outlet {
 public:
  virtual ~Outlet() = default;
  // After one failure it takes no more.
  virtual void append(std::string_view chunks) = 0;
  // True if it had no room for so many bytes, and has begun anew.
  virtual bool rotate_for(size_t /*bytes*/) { return false; }
  virtual bool is_wanted() { return !has_failed(); }
  virtual bool has_failed() const = 0;
};

class Spool final : public Outlet {
 public:
  // `preamble` starts every file. With a `size_limit`, a full file becomes PATH.old and a new one
  // begins. Throws std::system_error if the file cannot be made.
  Spool(std::string path, std::string preamble, uint64_t size_limit);

  // A failure is reported on stderr.
  void append(std::string_view chunks) override;
  bool rotate_for(size_t bytes) override;
  // Also false once the file was deleted, which is how a parent stops its children.
  bool is_wanted() override;
  bool has_failed() const override { return failed_; }

 private:
  void create();
  void fail(int error);

  std::string path_;
  std::string preamble_;
  uint64_t size_limit_;
  uint64_t size_ = 0;
  Descriptor file_;
  int64_t looked_for_ns_ = 0;
  bool failed_ = false;
};

}  // namespace gilmon
