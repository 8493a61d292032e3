// clang-format off
#define Py_BUILD_CORE_MODULE 1
#include <Python.h>
#undef HAVE_STD_ATOMIC  // As in python_frames.cpp.
// Attributes are read only from outside, which a free-threaded build never is. And 3.13t's header
// is not valid C++.
#if PY_VERSION_HEX >= 0x030B0000 && !defined(Py_GIL_DISABLED)
#include <internal/pycore_dict.h>
#endif
// clang-format on

#include "cpython/objects.h"

#include <algorithm>
#include <vector>

namespace gilmon {
namespace {

constexpr size_t kMaxText = 4096;
constexpr size_t kMaxBytes = 1 << 20;
constexpr size_t kMaxNames = 256;
constexpr size_t kWord = sizeof(uintptr_t);

template <typename Object>
bool is_a(const Object& copy, PyTypeObject& type, const SafeMemory& memory) {
  return address_of(reinterpret_cast<const PyObject*>(&copy)->ob_type) ==
         memory.target.address_of(&type);
}

void append_utf8(std::string& out, uint32_t point) {
  if (point > 0x10FFFF || (point >= 0xD800 && point < 0xE000)) point = 0xFFFD;
  const int extra = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
  out += static_cast<char>(extra == 0 ? point : 0xFF80U >> extra | point >> (6 * extra));
  for (int i = extra - 1; i >= 0; --i) out += static_cast<char>(0x80 | (point >> (6 * i) & 63));
}

}  // namespace

bool ObjectReader::read_text(uintptr_t object, std::string& out) {
  PyASCIIObject header;
  if (!memory_.read(object, header)) return false;
  out.clear();
  if (!is_a(header, PyUnicode_Type, memory_) || !header.state.compact) {
    out = "?";  // A subclass of str.
    return true;
  }
  const size_t width = header.state.kind;
  const size_t length = std::min(static_cast<size_t>(header.length), kMaxText);
  if (width != 1 && width != 2 && width != 4) return false;
  std::vector<char> units(length * width);
  const size_t offset = header.state.ascii ? sizeof(PyASCIIObject) : sizeof(PyCompactUnicodeObject);
  if (!memory_.read(object + offset, units.data(), units.size())) return false;
  for (size_t i = 0; i < length; ++i) {
    uint32_t point = 0;
    memcpy(&point, &units[i * width], width);
    append_utf8(out, point);
  }
  return true;
}

bool ObjectReader::read_bytes(uintptr_t object, std::string& out) {
  PyVarObject header;
  if (!memory_.read(object, header) || !is_a(header, PyBytes_Type, memory_) ||
      static_cast<size_t>(header.ob_size) > kMaxBytes) {
    return false;
  }
  out.resize(static_cast<size_t>(header.ob_size));
  return memory_.read(object + offsetof(PyBytesObject, ob_sval), out.data(), out.size());
}

std::optional<uint32_t> ObjectReader::small_number(uintptr_t object) {
  PyLongObject number;
  if (!memory_.read(object, number) || !is_a(number, PyLong_Type, memory_)) return std::nullopt;
#if PY_VERSION_HEX >= 0x030C0000
  constexpr uintptr_t kSign = 3, kNegative = 2;
  if ((number.long_value.lv_tag & kSign) == kNegative) return std::nullopt;
  const size_t digits = number.long_value.lv_tag >> 3;
  const digit first = number.long_value.ob_digit[0];
#else
  const auto digits = static_cast<size_t>(number.ob_base.ob_size);
  const digit first = number.ob_digit[0];
#endif
  return digits > 1 ? std::nullopt : std::optional<uint32_t>(digits == 0 ? 0 : first);
}

uintptr_t ObjectReader::word_at(uintptr_t address) {
  uintptr_t word = 0;
  return memory_.read(address, word) ? word : 0;
}

bool ObjectReader::is_text(uintptr_t object, const std::string& wanted) {
  std::string text;
  return word_at(object + offsetof(PyASCIIObject, length)) == wanted.size() &&
         read_text(object, text) && text == wanted;
}

std::optional<size_t> ObjectReader::index_of(uintptr_t tuple, const std::string& name) {
  const size_t count = std::min(word_at(tuple + offsetof(PyVarObject, ob_size)), kMaxNames);
  for (size_t index = 0; index < count; ++index) {
    if (is_text(word_at(tuple + offsetof(PyTupleObject, ob_item) + index * kWord), name)) {
      return index;
    }
  }
  return std::nullopt;
}

#ifdef Py_GIL_DISABLED

uintptr_t ObjectReader::attribute(uintptr_t, const std::string&) { return 0; }

#else

namespace {

// The entries of a dict's keys. Each ends in its key and its value.
struct Entries {
  uintptr_t first;
  size_t count;
  size_t size;
};

std::optional<Entries> entries_of(SafeMemory& memory, uintptr_t address) {
#if PY_VERSION_HEX >= 0x030B0000
  PyDictKeysObject keys;
  constexpr size_t kHeader = offsetof(PyDictKeysObject, dk_indices);
  if (!memory.read(address, &keys, kHeader) || keys.dk_log2_index_bytes > 16) return std::nullopt;
  return Entries{address + kHeader + (size_t{1} << keys.dk_log2_index_bytes),
                 static_cast<size_t>(keys.dk_nentries),
                 (keys.dk_kind == DICT_KEYS_GENERAL ? 3 : 2) * kWord};
#else
  struct {  // No header has it.
    size_t references, slots, look_up, usable, count;
  } keys;
  if (!memory.read(address, keys)) return std::nullopt;
  return Entries{address + sizeof keys + keys.slots * (keys.slots > UINT8_MAX ? 2 : 1), keys.count,
                 3 * kWord};
#endif
}

}  // namespace

// The instances of a class share their keys, and then each has its `values` apart.
uintptr_t ObjectReader::look_up(uintptr_t keys, uintptr_t values, const std::string& name) {
#if PY_VERSION_HEX >= 0x030B0000
  if (values != 0) values += offsetof(PyDictValues, values);
#endif
  const Entries entries = entries_of(memory_, keys).value_or(Entries{});
  for (size_t index = 0; index < std::min(entries.count, kMaxNames); ++index) {
    const uintptr_t end = entries.first + (index + 1) * entries.size;
    if (is_text(word_at(end - 2 * kWord), name)) {
      return word_at(values != 0 ? values + index * kWord : end - kWord);
    }
  }
  return 0;
}

uintptr_t ObjectReader::attribute(uintptr_t object, const std::string& name) {
  PyHeapTypeObject type;
  if (!memory_.read(word_at(object + offsetof(PyObject, ob_type)), type)) return 0;
  // Until someone asks for its __dict__, an instance has values and no dict.
#if PY_VERSION_HEX >= 0x030D0000
  const uintptr_t dict = word_at(object - 3 * kWord);
  const bool is_inline = dict == 0 && (type.ht_type.tp_flags & Py_TPFLAGS_INLINE_VALUES) != 0;
  const uintptr_t values = is_inline ? object + type.ht_type.tp_basicsize : 0;
#elif PY_VERSION_HEX >= 0x030C0000
  const uintptr_t dict = word_at(object - 3 * kWord), values = (dict & 1) != 0 ? dict + 1 : 0;
#elif PY_VERSION_HEX >= 0x030B0000
  const uintptr_t dict = word_at(object - 3 * kWord), values = word_at(object - 4 * kWord);
#else
  const uintptr_t dict = word_at(object + type.ht_type.tp_dictoffset), values = 0;
#endif
  if (values != 0) return look_up(address_of(type.ht_cached_keys), values, name);
  PyDictObject copy;
  if (!memory_.read(dict, copy) || !is_a(copy, PyDict_Type, memory_)) return 0;
  return look_up(address_of(copy.ma_keys), address_of(copy.ma_values), name);
}

#endif

}  // namespace gilmon
