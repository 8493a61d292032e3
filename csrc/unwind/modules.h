// Which ELF file is mapped at an address. Built from /proc, because the loader's own list needs
// a lock that a stalled holder, or a fork, may never give back.
#pragma once

#include <elf.h>

#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "os/procfs.h"
#include "os/safe_memory.h"
#include "unwind/cfi.h"

namespace gilmon {

// In the place of a path. gilmon/blame/names.py knows both.
inline constexpr char kGeneratedCode[] = "(generated code)";
inline constexpr char kUnknownCallers[] = "(unknown callers)";

struct Module {
  bool is_file() const { return path[0] != '('; }
  std::string file_name() const { return path.substr(path.rfind('/') + 1); }

  std::string path;
  uintptr_t base;
  Elf64_Ehdr header;  // Tells this file from another at the same address or path.
  uintptr_t bias = 0;
  uintptr_t eh_frame_header = 0;
  bool is_interpreter = false;
  Target owner{};
  std::unordered_map<uintptr_t, std::optional<UnwindRule>> rules;
};

class ModuleMap {
 public:
  ModuleMap(SafeMemory& memory, FileReader& files) : memory_(memory), files_(files) {}
  std::shared_ptr<Module> find(uintptr_t address);
  // Does not look for new ones.
  std::shared_ptr<Module> find_loaded(uintptr_t address);

 private:
  struct CodeRange {
    uintptr_t start;
    uintptr_t end;
    std::shared_ptr<Module> module;
  };
  std::shared_ptr<Module> load(std::string path, uintptr_t base);
  void refresh();

  SafeMemory& memory_;
  FileReader& files_;
  std::vector<CodeRange> ranges_;
  int64_t next_refresh_ns_ = 0;
};

}  // namespace gilmon
