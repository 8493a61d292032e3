// Reads Python objects without the GIL. They may be changing, freed or forged, so each read is
// bounded and can fail.
#pragma once

#include <optional>
#include <string>

#include "os/safe_memory.h"

namespace gilmon {

class ObjectReader {
 public:
  explicit ObjectReader(SafeMemory& memory) : memory_(memory) {}

  // As UTF-8, and cut short if it is very long.
  bool read_text(uintptr_t object, std::string& out);
  bool is_text(uintptr_t object, const std::string& wanted);
  bool read_bytes(uintptr_t object, std::string& out);
  // Returns the value of an int from zero to a few million, and nothing for any other object.
  std::optional<uint32_t> small_number(uintptr_t object);
  // Where a tuple of strings has this one.
  std::optional<size_t> index_of(uintptr_t tuple, const std::string& name);
  // Returns an attribute of an instance of a class that is written in Python, or zero if it has
  // none.
  uintptr_t attribute(uintptr_t object, const std::string& name);

 private:
  uintptr_t word_at(uintptr_t address);
  uintptr_t look_up(uintptr_t keys, uintptr_t values, const std::string& name);

  SafeMemory& memory_;
};

}  // namespace gilmon
