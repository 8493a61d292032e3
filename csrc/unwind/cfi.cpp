#include "unwind/cfi.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

namespace gilmon {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kStackPointer = 7, kFramePointer = 6;
#else
constexpr uint64_t kStackPointer = 31, kFramePointer = 29;
#endif

// Call frame instructions (DWARF 5, table 7.29), less their prefix DW_CFA_.
enum Opcode : uint8_t {
  kNop = 0x00,
  kAdvanceLoc1 = 0x02,
  kAdvanceLoc2 = 0x03,
  kAdvanceLoc4 = 0x04,
  kOffsetExtended = 0x05,
  kRestoreExtended = 0x06,
  kUndefined = 0x07,
  kSameValue = 0x08,
  kRegister = 0x09,
  kRememberState = 0x0A,
  kRestoreState = 0x0B,
  kDefCfa = 0x0C,
  kDefCfaRegister = 0x0D,
  kDefCfaOffset = 0x0E,
  kDefCfaExpression = 0x0F,
  kExpression = 0x10,
  kOffsetExtendedSf = 0x11,
  kDefCfaSf = 0x12,
  kDefCfaOffsetSf = 0x13,
  kValOffset = 0x14,
  kValOffsetSf = 0x15,
  kValExpression = 0x16,
  kAarch64NegateRaState = 0x2D,
  kGnuArgsSize = 0x2E,
  // These three have an operand in the low bits of the same byte.
  kAdvanceLoc = 0x40,
  kOffset = 0x80,
  kRestore = 0xC0,
};
constexpr unsigned kOperandBits = 0x3F;

// Operations of expressions (DWARF 5, table 7.9), less their prefix DW_OP_.
enum Operation : uint8_t {
  kAnd = 0x1A,
  kPlus = 0x22,
  kShl = 0x24,
  kGe = 0x2A,
  kLit0 = 0x30,
  kLit3 = kLit0 + 3,
  kLit15 = kLit0 + 15,
  kBregRsp = 0x77,
  kBregRip = 0x80,
};

// How .eh_frame stores a pointer (DW_EH_PE_): its format, and what it is relative to.
enum Encoding : uint8_t {
  kAbsolutePointer = 0x00,
  kUnsigned4 = 0x03,
  kUnsigned8 = 0x04,
  kSigned4 = 0x0B,
  kSigned8 = 0x0C,
  kPcRelative = 0x10,
  kDataRelative = 0x30,
};
constexpr uint8_t kFormatBits = 0x0F, kRelativeBits = 0x70;

// After a failed read it yields zeros and stays failed, so callers check once at the end.
struct Cursor {
  SafeMemory& memory;
  uintptr_t at;
  bool ok = true;

  template <typename Value>
  Value fixed() {
    Value value{};
    ok = ok && memory.read(at, value);
    at += sizeof value;
    return ok ? value : Value{};
  }

  uint64_t leb128(bool is_signed) {
    uint64_t value = 0;
    for (unsigned shift = 0; shift < 63;) {
      const auto byte = fixed<uint8_t>();
      value |= uint64_t{byte & 127U} << shift;
      shift += 7;
      if (byte < 128) return is_signed && (byte & 64) != 0 ? value | ~uint64_t{0} << shift : value;
    }
    ok = false;
    return 0;
  }
  uint64_t uleb() { return leb128(false); }
  int64_t sleb() { return static_cast<int64_t>(leb128(true)); }
  void skip_block() {
    const uint64_t size = uleb();
    at += size;
  }

  uintptr_t pointer(uint8_t encoding) {
    const uintptr_t base = (encoding & kRelativeBits) == kPcRelative ? at : 0;
    switch (encoding & kFormatBits) {
      case kAbsolutePointer:
      case kUnsigned8:
      case kSigned8: return base + fixed<uint64_t>();
      case kUnsigned4: return base + fixed<uint32_t>();
      case kSigned4: return base + static_cast<uintptr_t>(fixed<int32_t>());
      default: ok = false; return 0;
    }
  }
};

// The part that the descriptions of many functions share.
struct CommonEntry {
  uint64_t code_alignment = 0;
  int64_t data_alignment = 0;
  uint64_t return_register = 0;
  uint8_t pointer_encoding = 0;
  bool has_augmentation = false;
  uintptr_t program = 0;
  uintptr_t end = 0;
};

std::optional<CommonEntry> read_common_entry(Cursor in) {
  CommonEntry entry;
  const auto length = in.fixed<uint32_t>();
  entry.end = in.at + length;
  in.fixed<uint32_t>();
  const auto version = in.fixed<uint8_t>();
  std::string augmentation;
  for (char letter; augmentation.size() < 8 && (letter = in.fixed<char>()) != 0;) {
    augmentation += letter;
  }
  entry.code_alignment = in.uleb();
  entry.data_alignment = in.sleb();
  entry.return_register = version == 1 ? in.fixed<uint8_t>() : in.uleb();
  entry.has_augmentation = augmentation[0] == 'z';
  const uint64_t augmentation_size = entry.has_augmentation ? in.uleb() : 0;
  entry.program = in.at + augmentation_size;
  for (const char letter : augmentation) {
    if (letter == 'R') entry.pointer_encoding = in.fixed<uint8_t>();
    if (letter == 'L') in.fixed<uint8_t>();
    if (letter == 'P') in.pointer(in.fixed<uint8_t>());
  }
  return in.ok ? std::optional(entry) : std::nullopt;
}

// Runs call frame instructions (DWARF 5, section 6.4.2) up to one address.
class Machine {
 public:
  Machine(const CommonEntry& common, uintptr_t function, uintptr_t target)
      : common_(common), location_(function), target_(target) {
    rule_.function = function;
  }

  bool run(Cursor in, uintptr_t end) {
    while (in.ok && in.at < end && location_ <= target_) execute(in);
    initial_ = rule_;
    return in.ok;
  }
  const UnwindRule& rule() const { return rule_; }

 private:
  void advance(uint64_t units) { location_ += units * common_.code_alignment; }
  int64_t scaled(uint64_t units) const {
    return static_cast<int64_t>(units * static_cast<uint64_t>(common_.data_alignment));
  }

  void save(uint64_t reg, std::optional<int64_t> offset) {
    if (reg == common_.return_register) rule_.return_address = offset;
    if (reg == kFramePointer) rule_.frame_pointer = offset;
    rule_.lowest_saved = std::min(rule_.lowest_saved, offset.value_or(0));
  }
  void restore(uint64_t reg) {
    save(reg, reg == kFramePointer ? initial_.frame_pointer : initial_.return_address);
  }
  void lose(uint64_t reg) {
    if (reg == common_.return_register) rule_.outermost = true;
  }
  void set_base(uint64_t reg) {
    using Base = UnwindRule::Base;
    rule_.base = reg == kStackPointer   ? Base::kStackPointer
                 : reg == kFramePointer ? Base::kFramePointer
                                        : Base::kUnsupported;
    if (reg == kFramePointer) rule_.frame_pointer_set_at = location_;
  }

  // The one expression that is understood is the linker's for x86-64's PLT, through which most
  // calls into another library go: CFA = rsp + 8, or + 16 once the 16-byte entry has pushed.
  void set_base_by_expression(Cursor& in) {
    // Its length, then rsp + 8 + (((rip & 15) >= N) << 3). N differs with the kind of entry.
    std::array<uint8_t, 12> plt{11,   kBregRsp, 8,   kBregRip, 0,    kLit15,
                                kAnd, kLit0,    kGe, kLit3,    kShl, kPlus};
    constexpr size_t kPushedFrom = 7;  // Where N stands.
    const auto block = Cursor(in).fixed<decltype(plt)>();
    in.skip_block();
    plt[kPushedFrom] = block[kPushedFrom];
    rule_.is_plt = block == plt;
    rule_.base = rule_.is_plt ? UnwindRule::Base::kStackPointer : UnwindRule::Base::kUnsupported;
    rule_.cfa_offset = kLit0 + target_ % 16 >= block[kPushedFrom] ? 16 : 8;
  }

  void execute(Cursor& in) {
    const auto byte = in.fixed<uint8_t>();
    const unsigned operand = byte & kOperandBits;
    const unsigned opcode = byte > kOperandBits ? byte - operand : byte;
    switch (opcode) {
      case kNop:
      case kAarch64NegateRaState: break;
      case kAdvanceLoc: advance(operand); break;
      case kAdvanceLoc1: advance(in.fixed<uint8_t>()); break;
      case kAdvanceLoc2: advance(in.fixed<uint16_t>()); break;
      case kAdvanceLoc4: advance(in.fixed<uint32_t>()); break;
      case kOffset: save(operand, scaled(in.uleb())); break;
      case kRestore: restore(operand); break;
      case kRememberState: remembered_.push_back(rule_); break;
      case kRestoreState:
        in.ok = in.ok && !remembered_.empty();
        if (!in.ok) break;
        rule_ = remembered_.back();
        remembered_.pop_back();
        break;
      case kDefCfaOffset: rule_.cfa_offset = static_cast<int64_t>(in.uleb()); break;
      case kDefCfaOffsetSf: rule_.cfa_offset = scaled(in.leb128(true)); break;
      case kDefCfaExpression: set_base_by_expression(in); break;
      case kGnuArgsSize: in.uleb(); break;
      default: execute_on_register(opcode, in);
    }
  }

  // The instructions whose first operand is a register.
  void execute_on_register(unsigned opcode, Cursor& in) {
    const uint64_t reg = in.uleb();
    switch (opcode) {
      case kOffsetExtended: save(reg, scaled(in.uleb())); break;
      case kOffsetExtendedSf: save(reg, scaled(in.leb128(true))); break;
      case kRestoreExtended: restore(reg); break;
      case kUndefined: lose(reg); break;
      case kSameValue: save(reg, std::nullopt); break;
      case kRegister:
      case kValOffset:
      case kValOffsetSf:
        in.uleb();
        lose(reg);
        break;
      case kExpression:
      case kValExpression:
        in.skip_block();
        lose(reg);
        break;
      case kDefCfaRegister: set_base(reg); break;
      case kDefCfa:
        set_base(reg);
        rule_.cfa_offset = static_cast<int64_t>(in.uleb());
        break;
      case kDefCfaSf:
        set_base(reg);
        rule_.cfa_offset = scaled(in.leb128(true));
        break;
      default: in.ok = false;
    }
  }

  const CommonEntry& common_;
  uintptr_t location_;
  uintptr_t target_;
  UnwindRule rule_;
  UnwindRule initial_;
  std::vector<UnwindRule> remembered_;
};

// Searches the sorted table in .eh_frame_hdr for the description of the function at `address`.
uintptr_t find_description(SafeMemory& memory, uintptr_t header, uintptr_t address) {
  Cursor in{memory, header};
  const auto encodings = in.fixed<std::array<uint8_t, 4>>();
  in.pointer(encodings[1]);
  uintptr_t high = in.pointer(encodings[2]);
  if (!in.ok || encodings[3] != (kDataRelative | kSigned4)) return 0;
  uintptr_t found = 0;
  for (uintptr_t low = 0; low < high;) {
    const uintptr_t middle = low + (high - low) / 2;
    std::array<int32_t, 2> entry{};
    if (!memory.read(in.at + middle * sizeof entry, entry)) return 0;
    if (header + static_cast<uintptr_t>(entry[0]) <= address) {
      found = header + static_cast<uintptr_t>(entry[1]);
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return found;
}

}  // namespace

std::optional<UnwindRule> find_unwind_rule(SafeMemory& memory, uintptr_t eh_frame_header,
                                           uintptr_t address) {
  Cursor in{memory, find_description(memory, eh_frame_header, address)};
  const auto length = in.fixed<uint32_t>();
  const uintptr_t after_length = in.at;
  const std::optional<CommonEntry> common =
      read_common_entry({memory, after_length - in.fixed<uint32_t>()});
  if (!in.ok || !common) return std::nullopt;
  const uintptr_t function = in.pointer(common->pointer_encoding);
  const uintptr_t size = in.pointer(common->pointer_encoding & kFormatBits);
  if (address - function >= size) return std::nullopt;
  if (common->has_augmentation) in.skip_block();
  Machine machine(*common, function, address);
  if (!machine.run({memory, common->program}, common->end) ||
      !machine.run(in, after_length + length)) {
    return std::nullopt;
  }
  return machine.rule();
}

}  // namespace gilmon
