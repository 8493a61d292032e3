// Names for native functions. They are looked up while recording, so that a killed run, a hang
// diagnosis and a report on another machine all have them.
#pragma once

#include "unwind/unwinder.h"

namespace gilmon {

struct Symbol {
  std::string function;  // "libfoo.so+0x1234" if the file has no name for it.
  std::string library;
  bool in_interpreter = false;
};

// One pass over the symbol table of each module involved.
std::vector<Symbol> symbolize(const std::vector<NativeFrame>& frames);

// Demangled, without return type, template arguments, parameters or compiler suffixes.
std::string short_name(const std::string& symbol);

}  // namespace gilmon
