#include "unwind/modules.h"

#include <algorithm>
#include <cstring>

#include "cpython/python_frames.h"
#include "os/clock.h"

namespace gilmon {

std::shared_ptr<Module> ModuleMap::find(uintptr_t address) {
  if (auto module = find_loaded(address)) return module;
  // An address that is no code at all must not have the map read at every sample.
  const int64_t began = monotonic_ns();
  if (began < next_refresh_ns_) return nullptr;
  refresh();
  const int64_t ended = monotonic_ns();
  next_refresh_ns_ = ended + 50 * (ended - began);
  return find_loaded(address);
}

std::shared_ptr<Module> ModuleMap::find_loaded(uintptr_t address) {
  const auto range = std::partition_point(ranges_.begin(), ranges_.end(),
                                          [&](const CodeRange& r) { return r.end <= address; });
  if (range == ranges_.end() || address < range->start) return nullptr;
  Elf64_Ehdr header;
  const bool unchanged = memory_.read(range->module->base, header) &&
                         std::memcmp(&header, &range->module->header, sizeof header) == 0;
  return unchanged ? range->module : nullptr;
}

std::shared_ptr<Module> ModuleMap::load(std::string path, uintptr_t base) {
  auto module = std::make_shared<Module>();
  module->path = std::move(path);
  module->base = base;
  module->owner = memory_.target;
  if (!memory_.read(base, module->header) ||
      std::memcmp(module->header.e_ident, ELFMAG, SELFMAG) != 0) {
    return nullptr;
  }
  for (size_t i = 0; i < module->header.e_phnum; ++i) {
    Elf64_Phdr segment;
    if (!memory_.read(base + module->header.e_phoff + i * sizeof segment, segment)) return nullptr;
    if (segment.p_type == PT_LOAD && segment.p_offset == 0) module->bias = base - segment.p_vaddr;
    if (segment.p_type == PT_GNU_EH_FRAME) module->eh_frame_header = segment.p_vaddr;
  }
  if (module->eh_frame_header != 0) module->eh_frame_header += module->bias;
  return module;
}

void ModuleMap::refresh() {
  ranges_.clear();
  const std::string maps = files_.read(memory_.target.path("maps"));
  std::string_view first_path;
  uintptr_t first_start = 0;
  // start-end rwxp offset device inode path
  for (size_t at = 0, next; (next = maps.find('\n', at)) != std::string::npos; at = next + 1) {
    const std::string_view line(&maps[at], next - at);
    const size_t path_at = line.find_first_of("/[");
    char* rest = nullptr;
    const uintptr_t start = std::strtoull(&maps[at], &rest, 16);
    const uintptr_t end = std::strtoull(rest + 1, &rest, 16);
    const bool executable = rest[3] == 'x';
    if (path_at == std::string::npos) {
      if (!executable) continue;
      auto module = std::make_shared<Module>();
      module->path = kGeneratedCode;
      module->base = start;
      if (memory_.read(start, module->header)) ranges_.push_back({start, end, std::move(module)});
      continue;
    }
    if (std::strtoull(rest + 5, nullptr, 16) == 0) {
      first_path = line.substr(path_at);
      first_start = start;
    }
    if (!executable || line.substr(path_at) != first_path) continue;
    if (auto module = load(std::string(first_path), first_start)) {
      const auto interpreter = memory_.target.address_of(kCPython.address_in_module);
      module->is_interpreter = module->base <= interpreter && interpreter < end;
      ranges_.push_back({start, end, std::move(module)});
    }
  }
}

}  // namespace gilmon
