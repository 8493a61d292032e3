// One append-only spool file. docs/formats.md describes the layout.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "output/spool_file.h"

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
  enum class Room {
    kEnough,
    kInNewFile,  // It has begun anew, and needs the clock and the threads' names again.
    kNone,       // These bytes are lost.
  };

  virtual ~Outlet() = default;
  // Asked before each append, except for the few bytes with which a spool begins or ends.
  virtual Room make_room(size_t /*bytes*/) { return Room::kEnough; }
  virtual void append(std::string_view chunks) = 0;
  // Once a turn, and urgently before anyone uses `path()`. Returns true if all that it had been
  // given is lost, and it has begun anew.
  virtual bool look_after(bool /*is_urgent*/) { return false; }
  // Whether all that it has been given is on its way.
  virtual bool has_caught_up() const = 0;
  virtual bool is_wanted() const = 0;
  virtual bool is_a_childs() const { return false; }
  virtual std::string path() const { return ""; }
};

// What cannot be written, as on a full disk, is kept in memory up to a limit and tried again.
class Spool final : public Outlet {
 public:
  struct Limit {
    uint64_t bytes = uint64_t{4} << 30;
    // A full file then becomes PATH.old and a new one begins. Otherwise the recording ends there,
    // or when the disk is nearly full.
    bool rolls = false;
  };
  // `preamble` starts every file. Throws std::system_error if the file cannot be made.
  Spool(const std::string& path, const std::string& preamble, Limit limit, Rescue rescue);

  Room make_room(size_t bytes) override;
  void append(std::string_view chunks) override;
  bool look_after(bool is_urgent) override;
  bool has_caught_up() const override { return unwritten_.empty(); }
  bool is_wanted() const override { return file_.is_wanted(); }
  bool is_a_childs() const override { return file_.is_a_childs(); }
  std::string path() const override { return file_.path(); }

 private:
  void begin();
  bool is_disk_nearly_full(size_t bytes) const;
  void end(const std::string& why);

  SpoolFile file_;
  const std::string opening_;
  const Limit limit_;
  uint64_t size_ = 0;  // With what is unwritten.
  std::string unwritten_;
  bool has_warned_ = false, has_ended_ = false;
};

}  // namespace gilmon
