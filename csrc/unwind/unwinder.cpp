#include "unwind/unwinder.h"

#include <cstring>

#include "cpython/python_frames.h"

namespace gilmon {
namespace {

constexpr size_t kMaxFrames = 96;
// aarch64 may sign the upper bits of a return address.
constexpr uintptr_t kAddressMask = (uintptr_t{1} << 48) - 1;

bool read_slot(const StackSnapshot& stack, uintptr_t address, uintptr_t& out) {
  const uintptr_t offset = address - stack.stack_pointer;
  if (offset > stack.size || stack.size - offset < sizeof out) return false;
  std::memcpy(&out, stack.bytes + offset, sizeof out);
  return true;
}

}  // namespace

std::optional<UnwindRule> Unwinder::rule_at(Module& module, uintptr_t address) {
  constexpr size_t kMaxRules = 4096;
  if (module.rules.size() > kMaxRules) module.rules.clear();
  const auto [entry, is_new] = module.rules.try_emplace(address);
  if (is_new && module.eh_frame_header != 0) {
    entry->second = find_unwind_rule(memory_, module.eh_frame_header, address);
  }
  return entry->second;
}

#if defined(__x86_64__)

// The kernel does not show a blocked thread's frame pointer. But a frame of fixed size is as large
// as the registers that its prologue pushes and the one `sub $N, %rsp` among them.
std::optional<uintptr_t> Unwinder::frame_size_from_prologue(const UnwindRule& rule) {
  uint8_t code[72];
  if (!memory_.read(rule.frame_pointer_set_at, code)) return std::nullopt;
  const auto pushed = static_cast<uintptr_t>(-rule.lowest_saved);
  for (size_t i = 0; i + 7 <= sizeof code; ++i) {
    if (code[i] != 0x48 || code[i + 2] != 0xEC) continue;
    if (code[i + 1] == 0x83) return pushed + code[i + 3];
    if (code[i + 1] != 0x81) continue;
    uint32_t locals = 0;
    std::memcpy(&locals, &code[i + 3], sizeof locals);
    return pushed + locals;
  }
  return pushed;
}

bool Unwinder::follows_call(uintptr_t return_address) {
  uint8_t code[8];
  if (!memory_.read(return_address - sizeof code, code)) return false;
  if (code[3] == 0xE8) return true;
  for (const size_t length : {2U, 3U, 4U, 6U, 7U}) {
    if (code[8 - length] == 0xFF && (code[9 - length] >> 3 & 7) == 2) return true;
  }
  return false;
}

long Unwinder::syscall_before(uintptr_t program_counter) {
  uint8_t code[7];  // mov $number, %eax; syscall
  const bool matches = memory_.read(program_counter - sizeof code, code) && code[0] == 0xB8 &&
                       code[5] == 0x0F && code[6] == 0x05;
  return matches ? code[1] | code[2] << 8 : -1;
}

#else

std::optional<uintptr_t> Unwinder::frame_size_from_prologue(const UnwindRule&) {
  return std::nullopt;
}
bool Unwinder::follows_call(uintptr_t) { return false; }

long Unwinder::syscall_before(uintptr_t program_counter) {
  uint32_t code[2];  // mov x8, #number; svc #0
  const bool matches = memory_.read(program_counter - sizeof code, code) &&
                       (code[0] & 0xFFE0001F) == 0xD2800008 && code[1] == 0xD4000001;
  return matches ? static_cast<long>(code[0] >> 5 & 0xFFFF) : -1;
}

#endif

std::vector<NativeFrame> Unwinder::unwind(const StackSnapshot& stack) {
  memory_.forget();
  std::vector<NativeFrame> frames;
  Position at{stack.program_counter, stack.stack_pointer, stack.frame_pointer, stack.link_register};
  End end = walk(stack, at, frames);
  if (end == End::kInGeneratedCode) end = walk_past_generated_code(stack, at.stack_pointer, frames);
  if (end != End::kComplete && !frames.empty()) frames.push_back({unknown_, 0});
  return frames;
}

// Generated code has no rules for unwinding. Its caller is the first return address on the stack
// from which the rules lead all the way out.
Unwinder::End Unwinder::walk_past_generated_code(const StackSnapshot& stack, uintptr_t from,
                                                 std::vector<NativeFrame>& frames) {
  constexpr uintptr_t kReach = 4096;
  uintptr_t word = 0;
  for (uintptr_t slot = from; slot < from + kReach && read_slot(stack, slot, word); slot += 8) {
    const std::shared_ptr<Module> module = modules_.find_loaded(word);
    if (module == nullptr || !module->is_file() || !follows_call(word)) continue;
    Position at{word - 1, slot + sizeof word, 0, 0};
    std::vector<NativeFrame> callers;
    if (walk(stack, at, callers) != End::kComplete) continue;
    frames.insert(frames.end(), callers.begin(), callers.end());
    return End::kComplete;
  }
  return End::kLost;
}

Unwinder::End Unwinder::walk(const StackSnapshot& stack, Position& at,
                             std::vector<NativeFrame>& frames) {
  for (size_t depth = 0; depth < kMaxFrames; ++depth) {
    const std::shared_ptr<Module> module = modules_.find(at.address);
    if (module == nullptr) break;
    if (!module->is_file()) {
      frames.push_back({module, 0});
      return End::kInGeneratedCode;
    }
    const std::optional<UnwindRule> rule = rule_at(*module, at.address);
    if (rule && is_interpreter_loop(rule->function - memory_.target.shift)) return End::kComplete;
    if (!rule || !rule->is_plt) frames.push_back({module, rule ? rule->function : at.address});
    if (rule && rule->outermost) return End::kComplete;
    if (!rule || rule->base == UnwindRule::Base::kUnsupported) break;

    const bool from_frame_pointer = rule->base == UnwindRule::Base::kFramePointer;
    const bool inferred = from_frame_pointer && at.frame_pointer == 0;
    uintptr_t cfa = (from_frame_pointer ? at.frame_pointer : at.stack_pointer) +
                    static_cast<uintptr_t>(rule->cfa_offset);
    if (inferred) {
      const std::optional<uintptr_t> size = frame_size_from_prologue(*rule);
      if (!size) break;
      cfa = at.stack_pointer + *size;
    }
    const auto read_saved = [&](int64_t offset, uintptr_t& out) {
      return read_slot(stack, cfa + static_cast<uintptr_t>(offset), out);
    };
    uintptr_t caller = depth == 0 ? at.link_register : 0;
    if (rule->return_address && !read_saved(*rule->return_address, caller)) break;
    // In an epilogue the saved value lies below the stack pointer and is back in its register.
    if (rule->frame_pointer) read_saved(*rule->frame_pointer, at.frame_pointer);
    if (caller == 0 || cfa < at.stack_pointer || (inferred && !follows_call(caller))) break;
    at.stack_pointer = cfa;
    at.address = (caller & kAddressMask) - 1;  // Inside the call, which may end its function.
  }
  return End::kLost;
}

}  // namespace gilmon
