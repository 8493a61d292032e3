#include "hooks/got.h"

#include <dlfcn.h>
#include <link.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <system_error>

namespace gilmon {
namespace {

#if defined(__x86_64__)
constexpr unsigned kJumpSlot = R_X86_64_JUMP_SLOT, kGlobalData = R_X86_64_GLOB_DAT;
#elif defined(__aarch64__)
constexpr unsigned kJumpSlot = R_AARCH64_JUMP_SLOT, kGlobalData = R_AARCH64_GLOB_DAT;
#else
#error "gilmon records on x86-64 and aarch64"
#endif

struct LoadedModule {
  uintptr_t bias = 0;
  uintptr_t start = UINTPTR_MAX;
  uintptr_t end = 0;
  const Elf64_Dyn* dynamic = nullptr;

  bool contains(const void* address) const {
    const auto value = reinterpret_cast<uintptr_t>(address);
    return start <= value && value < end;
  }

  uintptr_t value(Elf64_Sxword tag) const {
    for (const Elf64_Dyn* entry = dynamic; entry->d_tag != DT_NULL; ++entry) {
      if (entry->d_tag == tag) return entry->d_un.d_val;
    }
    return 0;
  }

  template <typename Entry>
  const Entry* table(Elf64_Sxword tag) const {
    // glibc relocates these pointers in place and musl does not.
    const uintptr_t address = value(tag);
    return reinterpret_cast<const Entry*>(address < bias ? address + bias : address);
  }
};

LoadedModule module_containing(const void* address) {
  struct Search {
    const void* address;
    LoadedModule found;
  } search{address, {}};
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* data) {
        LoadedModule module;
        module.bias = info->dlpi_addr;
        for (int i = 0; i < info->dlpi_phnum; ++i) {
          const Elf64_Phdr& segment = info->dlpi_phdr[i];
          const uintptr_t start = module.bias + segment.p_vaddr;
          if (segment.p_type == PT_DYNAMIC) module.dynamic = reinterpret_cast<Elf64_Dyn*>(start);
          if (segment.p_type != PT_LOAD) continue;
          module.start = std::min(module.start, start);
          module.end = std::max(module.end, start + segment.p_memsz);
        }
        auto* state = static_cast<Search*>(data);
        if (!module.contains(state->address)) return 0;
        state->found = module;
        return 1;
      },
      &search);
  if (search.found.dynamic == nullptr) {
    throw std::runtime_error("the interpreter is not linked to libc dynamically");
  }
  return search.found;
}

std::vector<void**> find_slots(const LoadedModule& module, const char* symbol) {
  const auto* symbols = module.table<Elf64_Sym>(DT_SYMTAB);
  const auto* names = module.table<char>(DT_STRTAB);
  std::vector<void**> slots;
  for (auto [table_tag, size_tag] : {std::pair{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}}) {
    const auto* relocations = module.table<Elf64_Rela>(table_tag);
    const size_t count = module.value(size_tag) / sizeof(Elf64_Rela);
    // The linker puts the many relative relocations first; none of them names a symbol.
    for (size_t i = table_tag == DT_RELA ? module.value(DT_RELACOUNT) : 0; i < count; ++i) {
      const auto type = ELF64_R_TYPE(relocations[i].r_info);
      if (type != kJumpSlot && type != kGlobalData) continue;
      if (std::strcmp(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, symbol) == 0) {
        slots.push_back(reinterpret_cast<void**>(module.bias + relocations[i].r_offset));
      }
    }
  }
  return slots;
}

// Asks the kernel to OR zero into the word. The program headers cannot answer this: other tools
// leave a RELRO page writable, and would crash if we made it read-only behind their back.
bool is_writable(void* address) {
  uint32_t unused = 0;
  return syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, 0, address,
                 FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 0)) >= 0;
}

bool write_slot(void** slot, void* value) {
  const auto page_size = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  auto* page = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(slot) & ~(page_size - 1));
  const bool read_only = !is_writable(static_cast<void*>(slot));
  if (read_only && mprotect(page, page_size, PROT_READ | PROT_WRITE) != 0) return false;
  __atomic_store_n(slot, value, __ATOMIC_SEQ_CST);
  if (read_only) mprotect(page, page_size, PROT_READ);
  return true;
}

// An address inside the patched module is no place to forward to: a lazy stub overwrites the hook
// when it resolves, and a non-PIE executable's own PLT entry jumps back through the slot.
void* real_function(const LoadedModule& module, void* current, void* linked, const char* symbol) {
  for (void* candidate : {current, linked}) {
    if (!module.contains(candidate)) return candidate;
  }
  for (const char* library : {"libpthread.so.0", "libc.so.6"}) {
    void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
    if (handle == nullptr) continue;
    void* function = dlsym(handle, symbol);
    dlclose(handle);
    if (function != nullptr) return function;
  }
  throw std::runtime_error(std::string("cannot find ") + symbol + " in libc");
}

}  // namespace

void ImportPatch::install(const void* address_in_module) {
  if (!install_if_imported(address_in_module)) {
    throw std::runtime_error(std::string("the interpreter does not import ") + symbol_);
  }
}

bool ImportPatch::install_if_imported(const void* address_in_module) {
  // Slots that remove() had to leave: another tool patched over us and still calls our hook.
  // Forwarding to that tool would be a loop.
  const auto still_chained = [](const Slot& slot) { return *slot.address != slot.original; };
  if (std::any_of(slots_.begin(), slots_.end(), still_chained)) return true;
  slots_.clear();

  const LoadedModule module = module_containing(address_in_module);
  const std::vector<void**> addresses = find_slots(module, symbol_);
  if (addresses.empty()) return false;
  forward_->store(real_function(module, *addresses.front(), linked_, symbol_));
  for (void** address : addresses) {
    void* original = *address;
    if (!write_slot(address, hook_)) {
      throw std::system_error(errno, std::generic_category(), "mprotect of the interpreter's GOT");
    }
    slots_.push_back({address, original});
  }
  return true;
}

void ImportPatch::remove() {
  const auto restored = [&](const Slot& slot) {
    return *slot.address == hook_ && write_slot(slot.address, slot.original);
  };
  slots_.erase(std::remove_if(slots_.begin(), slots_.end(), restored), slots_.end());
}

}  // namespace gilmon
