// clang-format off
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
// Before 3.13 the internal headers would pull in C's <stdatomic.h>. Their other choice has the
// same layout and is valid C++.
#undef HAVE_STD_ATOMIC
#if PY_VERSION_HEX >= 0x030E0000
#include <internal/pycore_interpframe_structs.h>
#elif PY_VERSION_HEX >= 0x030B0000
#include <internal/pycore_frame.h>
#else
#include <frameobject.h>
#endif
// clang-format on

#include "cpython/python_frames.h"

#include <algorithm>
#include <tuple>

#include "os/clock.h"

namespace gilmon {
namespace {

#if PY_VERSION_HEX >= 0x030B0000
using Frame = _PyInterpreterFrame;
constexpr size_t kFrameHeader = offsetof(Frame, localsplus);
constexpr size_t kCodeHeader = offsetof(PyCodeObject, co_code_adaptive);
#else
using Frame = PyFrameObject;
constexpr size_t kFrameHeader = offsetof(Frame, f_blockstack);
constexpr size_t kCodeHeader = sizeof(PyCodeObject);
#endif
constexpr size_t kMaxDepth = 2048;
constexpr uintptr_t kTagBits = 3;

// `Read` is bool(address, out, size), so that one walk serves the sampler and a signal handler.
template <typename Read>
bool read_current_frame(Read read, uintptr_t thread_state, uintptr_t& frame) {
#if PY_VERSION_HEX >= 0x030D0000
  return read(thread_state + offsetof(PyThreadState, current_frame), &frame, sizeof frame);
#elif PY_VERSION_HEX >= 0x030B0000
  uintptr_t c_frame = 0;
  return read(thread_state + offsetof(PyThreadState, cframe), &c_frame, sizeof c_frame) &&
         read(c_frame + offsetof(_PyCFrame, current_frame), &frame, sizeof frame);
#else
  return read(thread_state + offsetof(PyThreadState, frame), &frame, sizeof frame);
#endif
}

// Moves `address` on to the caller. Leaves `out.code` zero for the interpreter's own shim frames.
template <typename Read>
bool read_frame(Read read, uintptr_t& address, RawFrame& out) {
  Frame frame;
  if (!read(address, &frame, kFrameHeader)) return false;
  out = {};
#if PY_VERSION_HEX >= 0x030E0000
  if (frame.owner < FRAME_OWNED_BY_INTERPRETER) out.code = frame.f_executable.bits & ~kTagBits;
#elif PY_VERSION_HEX >= 0x030D0000
  if (frame.owner != FRAME_OWNED_BY_CSTACK) out.code = address_of(frame.f_executable);
#elif PY_VERSION_HEX >= 0x030C0000
  if (frame.owner != FRAME_OWNED_BY_CSTACK) out.code = address_of(frame.f_code);
#else
  out.code = address_of(frame.f_code);
#endif
#if PY_VERSION_HEX >= 0x030D0000
  out.instruction = address_of(frame.instr_ptr);
#elif PY_VERSION_HEX >= 0x030B0000
  out.instruction = address_of(frame.prev_instr);
#else
  out.instruction = static_cast<uintptr_t>(frame.f_lasti);
#endif
#if defined(Py_GIL_DISABLED) && PY_VERSION_HEX >= 0x030E0000
  out.bytecode_copy = frame.tlbc_index;
#endif
#if PY_VERSION_HEX >= 0x030B0000
  out.is_generator = frame.owner == FRAME_OWNED_BY_GENERATOR;
  address = address_of(frame.previous);
#else
  out.is_generator = frame.f_gen != nullptr;
  address = address_of(frame.f_back);
#endif
  return true;
}

// In code units. Negative for a frame that has not begun to run; nothing for a torn read.
std::optional<int64_t> instruction_index([[maybe_unused]] SafeMemory& memory, const RawFrame& raw,
                                         [[maybe_unused]] const PyCodeObject& code) {
#if PY_VERSION_HEX >= 0x030B0000
  uintptr_t bytecode = raw.code + kCodeHeader;
#if defined(Py_GIL_DISABLED) && PY_VERSION_HEX >= 0x030E0000
  const uintptr_t copies = address_of(code.co_tlbc) + offsetof(_PyCodeArray, entries);
  if (!memory.read(copies + sizeof(char*) * raw.bytecode_copy, bytecode)) return std::nullopt;
#endif
  const int64_t index = static_cast<int64_t>(raw.instruction - bytecode) / 2;
  if (index < -1 || index >= code.ob_base.ob_size) return std::nullopt;
  return index < code._co_firsttraceable ? -1 : index;
#else
  return static_cast<int64_t>(raw.instruction);
#endif
}

// The formats are described in CPython's Objects/lnotab_notes.txt and locations.md. An instruction
// that belongs to no line gets the line before it.
int line_at(const std::string& table, int line, int64_t index,
            [[maybe_unused]] std::optional<Columns>& columns) {
  size_t cursor = 0;
  const auto next = [&] { return cursor < table.size() ? uint8_t(table[cursor++]) : uint8_t{0}; };
#if PY_VERSION_HEX >= 0x030B0000
  const auto varint = [&] {
    unsigned value = 0;
    for (unsigned shift = 0, byte = 64; (byte & 64) != 0 && shift < 30; shift += 6) {
      byte = next();
      value |= (byte & 63) << shift;
    }
    return value;
  };
  for (int64_t end = 0; cursor < table.size() && end <= index;) {
    const uint8_t first = next();
    const unsigned form = first >> 3 & 15;
    end += (first & 7) + 1;
    columns.reset();
    if (form < 10) {
      const unsigned byte = next(), start = form * 8 + (byte >> 4 & 7);
      columns = {start, 0, start + (byte & 15)};
    } else if (form <= 12) {
      line += static_cast<int>(form) - 10;
      columns = {next(), 0, next()};
    } else if (form <= 14) {
      const unsigned delta = varint();
      line += static_cast<int>(delta >> 1) * ((delta & 1) != 0 ? -1 : 1);
    }
    if (form == 14) {
      const unsigned more_lines = varint(), start = varint(), stop = varint();
      if (start != 0 && stop != 0) columns = {start - 1, more_lines, stop - 1};
    }
    while (cursor < table.size() && (table[cursor] & 128) == 0) ++cursor;
  }
#else
  for (int64_t end = 0; cursor < table.size() && end <= index * 2;) {
    end += next();
    const auto delta = static_cast<int8_t>(next());
    if (delta != -128) line += delta;
  }
#endif
  return line;
}

#if PY_VERSION_HEX >= 0x030B0000
// How many values are on the stack when an exception at this instruction is caught. The format is
// in CPython's notes on exception handling.
size_t depth_of_handler(const std::string& table, int64_t index) {
  size_t cursor = 0;
  const auto varint = [&] {
    unsigned value = 0;
    for (unsigned byte = 64; (byte & 64) != 0 && cursor < table.size();) {
      byte = uint8_t(table[cursor++]);
      value = value << 6 | (byte & 63);
    }
    return int64_t{value};
  };
  while (cursor < table.size()) {
    const int64_t start = varint(), length = varint();
    varint();
    const int64_t depth = varint() >> 1;
    if (start <= index && index < start + length) return static_cast<size_t>(depth);
  }
  return 0;
}
#endif

template <typename Object>
uintptr_t type_of(const Object& copy) {
  return address_of(reinterpret_cast<const PyObject*>(&copy)->ob_type);
}

uint32_t thread_id(const PyThreadState& state, [[maybe_unused]] SafeMemory& memory) {
#if PY_VERSION_HEX >= 0x030B0000
  return static_cast<uint32_t>(state.native_thread_id);
#else
  // Only the pthread_t is known, and it may be stale, so libc is shown a copy of what it points to.
  alignas(64) char copy[4096] = {};
  clockid_t clock = 0;
  if (memory.read_some(state.thread_id, copy, sizeof copy) == 0 ||
      pthread_getcpuclockid(reinterpret_cast<pthread_t>(copy), &clock) != 0) {
    return 0;
  }
  return static_cast<uint32_t>(~(clock >> 3));
#endif
}

bool read_directly(uintptr_t from, void* out, size_t size) {
  memcpy(out, reinterpret_cast<const void*>(from), size);
  return true;
}

// A deep recursion is known by its two ends.
std::vector<RawFrame> shortened(std::vector<RawFrame> frames) {
  constexpr ptrdiff_t kInnermost = 64, kOutermost = 32;
  if (frames.size() > kInnermost + kOutermost) {
    frames.erase(frames.begin() + kInnermost, frames.end() - kOutermost);
  }
  return frames;
}

// Keeps the callers that stand still in both, and the function that the last of them is in.
void keep_agreed(std::vector<RawFrame>& frames, const std::vector<RawFrame>& later) {
  auto [own, other] = std::mismatch(frames.rbegin(), frames.rend(), later.rbegin(), later.rend());
  if (own != frames.rend() && other != later.rend() && own->code == other->code) ++own;
  frames.erase(frames.begin(), own.base());
}

uint32_t fingerprint(const void* own_thread_state) {
#if PY_VERSION_HEX >= 0x030D0000
  const void* running = PyThreadState_GetUnchecked();
#else
  const void* running = _PyThreadState_UncheckedGet();
#endif
  if (own_thread_state == nullptr || own_thread_state == running) return 0;
  constexpr size_t kDeepest = 128;
  uintptr_t address = 0;
  uint64_t hash = 0;
  read_current_frame(read_directly, address_of(own_thread_state), address);
  for (size_t depth = 0; address != 0 && depth < kDeepest; ++depth) {
    RawFrame frame;
    read_frame(read_directly, address, frame);
    if (frame.code == 0) continue;
    for (const uint64_t word : {frame.code, frame.instruction}) {
      hash = (hash ^ hash >> 29 ^ word) * 0x9E3779B97F4A7C15;
    }
  }
  return static_cast<uint32_t>(hash >> 32);
}

struct FoundFrame {
  size_t depth;
  uintptr_t address;
  const RawFrame& raw;
  const PyCodeObject& code;  // Its header, as read and unchecked.
};

// From the innermost outwards, for as long as `visit` returns true.
template <typename Visit>
void visit_frames(SafeMemory& memory, uintptr_t thread_state, Visit visit) {
  memory.forget();
  const auto read = [&](uintptr_t from, void* out, size_t size) {
    return memory.read(from, out, size);
  };
  uintptr_t next = 0;
  read_current_frame(read, thread_state, next);
  for (size_t depth = 0; next != 0 && depth < kMaxDepth; ++depth) {
    const uintptr_t address = next;
    RawFrame raw;
    PyCodeObject code;
    if (!read_frame(read, next, raw)) return;
    if (read(raw.code, &code, kCodeHeader) && !visit(FoundFrame{depth, address, raw, code})) return;
  }
}

uint32_t holder_of_gil() {
  SafeMemory memory;
  const std::optional<GilState> gil = read_gil(memory);
  if (!gil || !gil->is_locked) return 0;
  return FrameReader(memory).thread(gil->last_holder).value_or(PythonThread{}).tid;
}

}  // namespace

const Interpreter kCPython{
    reinterpret_cast<const void*>(&PyEval_SaveThread),
    [] { PyEval_RestoreThread(PyEval_SaveThread()); },
    []() -> const void* { return PyGILState_GetThisThreadState(); },
    fingerprint,
    adopt_gil,
    holder_of_gil,
};

uintptr_t FrameReader::holder_state() {
  return __atomic_load_n(reinterpret_cast<uintptr_t*>(address_of_last_holder()), __ATOMIC_RELAXED);
}

std::optional<PythonThread> FrameReader::thread_at(uintptr_t address, uintptr_t& next) {
  PyThreadState state;
  if (!memory_.read(address, state) || address_of(state.interp) != main_interpreter(memory_)) {
    return std::nullopt;
  }
  next = address_of(state.next);
  return PythonThread{address, ids_.outer(thread_id(state, memory_)), state.thread_id};
}

std::optional<PythonThread> FrameReader::thread(uintptr_t thread_state) {
  memory_.forget();
  uintptr_t next = 0;
  return thread_at(thread_state, next);
}

std::vector<PythonThread> FrameReader::threads() {
  memory_.forget();
  std::vector<PythonThread> result;
  uintptr_t address = newest_thread_state(memory_);
  while (address != 0 && result.size() < kMaxDepth) {
    const std::optional<PythonThread> found = thread_at(address, address);
    if (!found) break;
    result.insert(result.begin(), *found);
  }
  return result;
}

std::optional<std::vector<RawFrame>> FrameReader::whole_chain(uintptr_t thread_state) {
  memory_.forget();
  const auto read = [&](uintptr_t from, void* out, size_t size) {
    return memory_.read(from, out, size);
  };
  uintptr_t address = 0;
  if (!read_current_frame(read, thread_state, address)) return std::nullopt;
  std::vector<RawFrame> frames;
  RawFrame frame;
  for (size_t depth = 0; address != 0 && depth < kMaxDepth; ++depth) {
    if (!read_frame(read, address, frame)) return std::nullopt;
    if (frame.code != 0) frames.push_back(frame);
  }
#if PY_VERSION_HEX >= 0x030C0000
  // A running generator has at least a shim frame under it. This one is in the middle of a yield,
  // where a thread that has lost its core can stand for any number of reads.
  if (address == 0 && frame.is_generator) return std::nullopt;
#endif
  return frames;
}

std::optional<std::vector<RawFrame>> FrameReader::raw_frames(uintptr_t thread_state) {
  auto frames = whole_chain(thread_state);
  return frames ? std::optional(shortened(std::move(*frames))) : std::nullopt;
}

// One read takes as long as many calls. It can join a frame that has returned to a caller that has
// gone on, and it finds a generator that has yielded without any caller. So a call is believed only
// if its caller stands at the same instruction in several reads.
std::optional<SteadyFrames> FrameReader::steady_frames(uintptr_t thread_state,
                                                       const std::vector<RawFrame>& as_before) {
  constexpr int kAgreeingReads = 3, kMostReads = 16;
  std::vector<RawFrame> agreed, orphaned;
  bool has_moved = false;
  int agreeing = 0;
  for (int reads = 0; reads < kMostReads && agreeing < kAgreeingReads; ++reads) {
    auto frames = whole_chain(thread_state);
    if (!frames) {
      has_moved = true;
    } else if (reads == 0 && !as_before.empty() && *frames == as_before) {
      return SteadyFrames{std::move(*frames), false};
    } else if (!frames->empty() && frames->back().is_generator) {
      has_moved |= !orphaned.empty() && orphaned != *frames;
      orphaned = std::move(*frames);
    } else if (agreeing++ == 0) {
      agreed = std::move(*frames);
    } else if (*frames != agreed) {
      has_moved = true;
      keep_agreed(agreed, *frames);
    }
    if (agreeing == kAgreeingReads && !(has_moved && agreed.empty())) {
      return SteadyFrames{shortened(std::move(agreed)), has_moved || !orphaned.empty()};
    }
  }
  // Native code can drive a generator with no Python caller at all.
  if (agreeing != 0 || orphaned.empty() || has_moved) return std::nullopt;
  return SteadyFrames{shortened(std::move(orphaned)), false};
}

RawFrame own_innermost_frame() {
  uintptr_t address = 0;
  RawFrame frame;
  read_current_frame(read_directly, address_of(PyThreadState_Get()), address);
  while (address != 0 && frame.code == 0) read_frame(read_directly, address, frame);
  return frame;
}

uintptr_t innermost_code(const void* own_thread_state) {
  uintptr_t address = 0;
  RawFrame frame;
  read_current_frame(read_directly, address_of(own_thread_state), address);
  if (address != 0) read_frame(read_directly, address, frame);
  return frame.code;
}

std::array<RawFrame, 3> own_frames(const void* own_thread_state) {
  std::array<RawFrame, 3> frames{};
  uintptr_t address = 0;
  if (own_thread_state != nullptr)
    read_current_frame(read_directly, address_of(own_thread_state), address);
  for (RawFrame& frame : frames) {
    while (address != 0 && frame.code == 0) read_frame(read_directly, address, frame);
  }
  return frames;
}

RawFrame innermost_frame(uintptr_t thread_state) {
  const auto read = [](uintptr_t from, void* out, size_t size) {
    return kernel_read(from, out, size) == size;
  };
  uintptr_t address = 0;
  RawFrame frame;
  if ((thread_state != 0 || read(address_of_last_holder(), &thread_state, sizeof thread_state)) &&
      read_current_frame(read, thread_state, address)) {
    read_frame(read, address, frame);
  }
  return frame;
}

bool FrameReader::resolve_frame(const RawFrame& raw, PythonStack& stack) {
  PyCodeObject header;
  if (!memory_.read(raw.code, &header, kCodeHeader) ||
      type_of(header) != memory_.target.address_of(&PyCode_Type))
    return false;
  const std::optional<int64_t> index = instruction_index(memory_, raw, header);
  if (!index) return false;
  if (*index < 0) return true;

  // The allocator may hand a new code object and its parts the addresses of a freed one. So an
  // entry that looks the same is trusted only for a fraction of the time that it has proved stable.
  constexpr int64_t kLongestTrust = kSecond;
  const std::array<uintptr_t, 4> identity{
      address_of(header.co_filename), address_of(header.co_name), address_of(header.co_linetable),
      static_cast<uintptr_t>(header.co_firstlineno)};
  const int64_t now = monotonic_ns();
  Code& code = codes_[raw.code];
  if (code.identity != identity || now > code.trusted_until_ns) {
    Code fresh{identity, now, now, {}, {}, {}};
    if (!objects.read_text(address_of(header.co_filename), fresh.file) ||
        !objects.read_text(address_of(header.co_name), fresh.function) ||
        !objects.read_bytes(address_of(header.co_linetable), fresh.line_table)) {
      return false;
    }
    if (std::tie(code.identity, code.file, code.function, code.line_table) !=
        std::tie(identity, fresh.file, fresh.function, fresh.line_table)) {
      code = std::move(fresh);
    }
    code.trusted_until_ns = now + std::min((now - code.first_seen_ns) / 32, kLongestTrust);
  }
  stack.trusted_until_ns = std::min(stack.trusted_until_ns, code.trusted_until_ns);
  std::optional<Columns> columns;
  const int line = line_at(code.line_table, header.co_firstlineno, *index, columns);
  if (line == 0) return true;  // A module's code that has not reached its first line.
  if (stack.frames.empty()) {
    stack.instruction = static_cast<uint32_t>(*index);
    stack.columns = columns;
  }
  stack.frames.push_back({code.file, code.function, static_cast<uint32_t>(std::max(line, 0))});
  return true;
}

std::optional<PythonStack> FrameReader::resolve(const std::vector<RawFrame>& raw) {
  constexpr size_t kMaxCodes = 2048;
  if (codes_.size() > kMaxCodes) codes_.clear();
  PythonStack stack;
  for (const RawFrame& frame : raw) {
    if (!resolve_frame(frame, stack)) return std::nullopt;
  }
  return stack;
}

HeldValues FrameReader::values(uintptr_t thread_state) {
  HeldValues values;
  visit_frames(memory_, thread_state, [&](const FoundFrame& found) {
    const PyCodeObject& code = found.code;
    if (type_of(code) != memory_.target.address_of(&PyCode_Type)) return true;
#if PY_VERSION_HEX >= 0x030B0000
    const uintptr_t stack = found.address + kFrameHeader + sizeof(void*) * code.co_nlocalsplus;
    std::string table;
    objects.read_bytes(address_of(code.co_exceptiontable), table);
    const size_t entered =
        depth_of_handler(table, instruction_index(memory_, found.raw, code).value_or(-1));
#else
    Frame frame;
    if (!memory_.read(found.address, frame) || static_cast<size_t>(frame.f_iblock) > CO_MAXBLOCKS) {
      return false;
    }
    const uintptr_t stack = address_of(frame.f_valuestack);
    const size_t entered = frame.f_iblock == 0 ? 0 : frame.f_blockstack[frame.f_iblock - 1].b_level;
#endif
    constexpr size_t kMaxValues = 256;
    const size_t count = found.depth == 0 ? static_cast<size_t>(code.co_stacksize) : entered;
    for (size_t slot = 0; slot < std::min(count, kMaxValues); ++slot) {
      uintptr_t value = 0;
      memory_.read(stack + slot * sizeof value, value);
      (slot < entered ? values.entered : values.innermost).push_back(value & ~kTagBits);
    }
    return true;
  });
  return values;
}

uintptr_t FrameReader::argument(uintptr_t thread_state, const std::string& function,
                                const std::string& name) {
  uintptr_t argument = 0;
  visit_frames(memory_, thread_state, [&](const FoundFrame& found) {
    if (!objects.is_text(address_of(found.code.co_name), function)) return true;
#if PY_VERSION_HEX >= 0x030B0000
    const auto index = objects.index_of(address_of(found.code.co_localsplusnames), name);
    const uintptr_t locals = found.address + kFrameHeader;
#else
    const auto index = objects.index_of(address_of(found.code.co_varnames), name);
    const uintptr_t locals = found.address + offsetof(Frame, f_localsplus);
#endif
    uintptr_t value = 0;
    if (!index || !memory_.read(locals + *index * sizeof value, value)) return true;
    argument = value & ~kTagBits;
    return false;
  });
  return argument;
}

std::optional<PythonLock> FrameReader::as_lock(uintptr_t object) {
  // How _thread's two locks begin, whichever way they are built.
  struct {
    PyObject head;
    uintptr_t lock;
    uintptr_t owner;
  } fields;
  if (!memory_.read(object, fields)) return std::nullopt;
  if (type_of(fields) == memory_.target.address_of(&PyCFunction_Type)) {
    const bool is_bound = memory_.read(object + offsetof(PyCFunctionObject, m_self), object);
    if (!is_bound || !memory_.read(object, fields)) return std::nullopt;
  }
  uintptr_t name_address = 0;
  char name[16] = {};
  memory_.read(type_of(fields) + offsetof(PyTypeObject, tp_name), name_address);
  memory_.read_some(name_address, name, sizeof name - 1);
  const PythonLock lock{object + sizeof fields.head, fields.lock, fields.owner};
  if (strcmp(name, "_thread.RLock") == 0) return lock;
  if (strcmp(name, "_thread.lock") == 0) return PythonLock{lock.address, lock.semaphore, {}};
  return std::nullopt;
}

bool is_interpreter_loop(uintptr_t function) {
  return function == reinterpret_cast<uintptr_t>(&_PyEval_EvalFrameDefault) ||
         function == reinterpret_cast<uintptr_t>(&PyEval_EvalCode);
}

const char* builtin_function_name(uintptr_t function) {
  const std::pair<const PyTypeObject*, const char*> destructors[] = {
      {&PyList_Type, "list_dealloc"},           {&PyDict_Type, "dict_dealloc"},
      {&PyTuple_Type, "tuple_dealloc"},         {&PySet_Type, "set_dealloc"},
      {&PyByteArray_Type, "bytearray_dealloc"},
  };
  for (const auto& [type, name] : destructors) {
    if (function == reinterpret_cast<uintptr_t>(type->tp_dealloc)) return name;
  }
  return nullptr;
}

std::vector<void*> instances_beside([[maybe_unused]] void* type) {
  std::vector<void*> found;
#ifndef Py_GIL_DISABLED
  // PyGC_Head, which stands before each object. The list's own head is followed by other fields
  // of the interpreter, which never equal `type`.
  struct Link {
    uintptr_t next_and_flags;
    uintptr_t previous;
  };
  if (PyObject_GC_IsTracked(static_cast<PyObject*>(type)) == 0) return found;
  Link* const first = static_cast<Link*>(type) - 1;
  Link* link = first;
  do {
    if (reinterpret_cast<PyObject*>(link + 1)->ob_type == type) found.push_back(link + 1);
    link = reinterpret_cast<Link*>(link->next_and_flags & ~uintptr_t{3});
  } while (link != first);
#endif
  return found;
}

int last_instruction(void* frame_object) {
#if PY_VERSION_HEX >= 0x030B0000
  return PyFrame_GetLasti(static_cast<PyFrameObject*>(frame_object));
#else
  return static_cast<PyFrameObject*>(frame_object)->f_lasti;
#endif
}

void* profile_function(void* thread_state) {
  return reinterpret_cast<void*>(static_cast<PyThreadState*>(thread_state)->c_profilefunc);
}

void* swap_profile_function(void* thread_state, [[maybe_unused]] void* function) {
  void* previous = profile_function(thread_state);
#if PY_VERSION_HEX < 0x030C0000
  auto* state = static_cast<PyThreadState*>(thread_state);
  state->c_profilefunc = reinterpret_cast<Py_tracefunc>(function);
#if PY_VERSION_HEX >= 0x030B0000
  PyThreadState_EnterTracing(state);
  PyThreadState_LeaveTracing(state);  // Works out afresh whether the thread is traced.
#else
  state->cframe->use_tracing = !state->tracing && (function || state->c_tracefunc);
#endif
#endif
  return previous;
}

}  // namespace gilmon
