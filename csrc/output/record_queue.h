// Samples and notes waiting for the writer.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "cpython/python_frames.h"
#include "unwind/unwinder.h"

namespace gilmon {

// Part of the spool format; gilmon/spool/layout.py has the same lists.
enum SampleKind : uint8_t {
  kRunning = 0,
  kBlocked = 1,
  kCpuStack = 2,
  kWaiter = 3,
  kUncontended = 4,
  // Of a thread that has woken another: whether it was waiting for input.
  kListening = 5,
  kNotListening = 6,
  // Of such a thread while the trainer is blocked: it held the GIL, ran without it, or slept.
  kAwaitedHolding = 7,
  kAwaitedRunning = 8,
  kAwaitedAsleep = 9
};

// What else a sample of the holder showed.
enum SampleSign : uint8_t {
  kMoving = 1,
  kFaulting = 2,
  kFinalizing = 4,
  kCollecting = 8,
  kPreempted = 16,
  // It is of an event loop's thread instead, and that did not hold the GIL.
  kInTurn = 32,
  kReleased = 64
};

struct Sample {
  uint64_t ticks;
  uint32_t tid;
  uint32_t python_stack;  // Ids defined by notes; zero for none.
  uint32_t native_stack;
  uint16_t instruction;  // Offset in the innermost Python frame, modulo 2^16.
  uint8_t kind;
  uint8_t signs = 0;
};

// A sample of the holder with its stacks spelt out, since their ids last only as long as a spool.
struct Sighting {
  Sample sample{};
  std::shared_ptr<const std::string> stack;  // File, line and function of each frame, between NULs.
  std::vector<NativeFrame> native;
  long syscall = -1;
  std::optional<Columns> columns;
};

// One line of JSON.
class Note {
 public:
  explicit Note(const char* kind) { text("note", kind); }
  Note& number(const char* key, int64_t value);
  Note& text(const char* key, std::string_view value);
  Note& numbers(const char* key, const std::vector<uint32_t>& values);
  std::string line() const { return json_ + "}\n"; }

 private:
  void begin(const char* key);
  std::string json_;
};

class RecordQueue {
 public:
  void add(const Note& note) { add_lines(note.line()); }
  void add_lines(std::string_view lines);
  // These lines also begin every later spool file.
  void add_lasting(std::string_view lines);
  std::string lasting();
  void add(const Sample& sample);
  void take(std::string& notes, std::vector<Sample>& samples);
  void add_sighting(Sighting sighting);
  std::vector<Sighting> take_sightings();

  // Ids are unique in the process, so that a definition can never be mistaken for an older one.
  uint32_t new_id() { return ++last_id_; }

  // Goes up whenever a spool file begins. Whoever defines ids then defines them afresh.
  std::atomic<uint32_t> epoch{0};
  std::atomic<bool> wants_sightings{false};

 private:
  std::mutex mutex_;
  std::string notes_;
  std::string lasting_;
  std::vector<Sample> samples_;
  std::vector<Sighting> sightings_;
  std::atomic<uint32_t> last_id_{0};
};

}  // namespace gilmon
