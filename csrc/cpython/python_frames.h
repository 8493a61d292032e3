// Reads other threads' Python frames without the GIL. Every difference between CPython versions
// is in this folder.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "cpython/objects.h"
#include "cpython/runtime.h"
#include "hooks/gil_hooks.h"
#include "os/procfs.h"

namespace gilmon {

extern const Interpreter kCPython;

// A frame as read from memory, before anything about it has been checked.
struct RawFrame {
  uintptr_t code = 0;
  uintptr_t instruction = 0;
  int bytecode_copy = 0;  // Free-threaded builds give each thread its own.
  bool is_generator = false;
  bool operator==(const RawFrame& other) const {
    return code == other.code && instruction == other.instruction;
  }
  bool operator<(const RawFrame& other) const {
    return code != other.code ? code < other.code : instruction < other.instruction;
  }
};

struct SteadyFrames {
  std::vector<RawFrame> frames;  // Innermost first.
  bool has_moved = false;        // Between the reads, so the thread is running Python code.
};

struct PythonFrame {
  std::string file;
  std::string function;
  uint32_t line;
};

// The columns of the source that an instruction was compiled from. Python 3.10 does not keep them.
struct Columns {
  uint32_t start;
  uint32_t more_lines;
  uint32_t end;
};

struct PythonStack {
  std::vector<PythonFrame> frames;  // Innermost first.
  uint32_t instruction = 0;
  std::optional<Columns> columns;  // Of that instruction.
  // Until then, the same raw frames may be taken for this stack without another look.
  int64_t trusted_until_ns = INT64_MAX;
};

struct PythonThread {
  uintptr_t state;
  uint32_t tid;
  uintptr_t ident;  // As threading.get_ident() gives it.
};

// Addresses of objects on a thread's value stacks.
struct HeldValues {
  // Below the innermost `try` or `with` of each frame, where a `with` keeps its manager.
  std::vector<uintptr_t> entered;
  // All of the innermost frame's, of which some may be left over from earlier.
  std::vector<uintptr_t> innermost;
};

struct PythonLock {
  // It is one of the two: a word in the object, or the semaphore to which that word points.
  uintptr_t address;
  uintptr_t semaphore;
  std::optional<uintptr_t> owner_ident;  // Only an RLock has one.
};

class FrameReader {
 public:
  explicit FrameReader(SafeMemory& memory)
      : objects(memory), memory_(memory), ids_(memory.target) {}

  // Of our own interpreter.
  uintptr_t holder_state();
  std::optional<PythonThread> thread(uintptr_t thread_state);
  std::vector<PythonThread> threads();
  // For a thread that stands still. Innermost first; nothing if the chain is broken.
  std::optional<std::vector<RawFrame>> raw_frames(uintptr_t thread_state);
  // The same, without leaving out the middle of a deep stack.
  std::optional<std::vector<RawFrame>> whole_chain(uintptr_t thread_state);
  // For a thread that may be running. If it stands `as_before`, one read is enough.
  std::optional<SteadyFrames> steady_frames(uintptr_t thread_state,
                                            const std::vector<RawFrame>& as_before = {});
  // Nothing if a frame turns out not to be one.
  std::optional<PythonStack> resolve(const std::vector<RawFrame>& raw);

  // For a thread that stands still.
  HeldValues values(uintptr_t thread_state);
  // Returns an argument of the innermost call of a function so named, or zero if there is none.
  uintptr_t argument(uintptr_t thread_state, const std::string& function, const std::string& name);
  // Takes a lock, or one of its bound methods.
  std::optional<PythonLock> as_lock(uintptr_t object);

  ObjectReader objects;

 private:
  struct Code {
    std::array<uintptr_t, 4> identity{};
    int64_t first_seen_ns = 0;
    int64_t trusted_until_ns = 0;
    std::string file;
    std::string function;
    std::string line_table;
  };
  std::optional<PythonThread> thread_at(uintptr_t address, uintptr_t& next);
  bool resolve_frame(const RawFrame& raw, PythonStack& stack);

  SafeMemory& memory_;
  ThreadIds ids_;
  std::unordered_map<uintptr_t, Code> codes_;
};

// Safe in a signal handler. Zero stands for the thread that holds the GIL.
RawFrame innermost_frame(uintptr_t thread_state);
// For a hook, of the calling thread's state. Zero if it runs no code.
uintptr_t innermost_code(const void* own_thread_state);
// The same for its innermost frames.
std::array<RawFrame, 3> own_frames(const void* own_thread_state);

// Where a native stack meets the innermost Python frame.
bool is_interpreter_loop(uintptr_t function);
// A name for the few functions that matter in an interpreter stripped of its symbols, or null.
const char* builtin_function_name(uintptr_t function);

// The rest need the GIL.
RawFrame own_innermost_frame();
// The instances of `type` in the same list of the collector as the type itself. After gc.freeze()
// that is the permanent generation, which the gc module does not show.
std::vector<void*> instances_beside(void* type);
int last_instruction(void* frame_object);
// Sets a thread's C profile function without touching its argument. Only before Python 3.12.
void* swap_profile_function(void* thread_state, void* function);
void* profile_function(void* thread_state);

}  // namespace gilmon
