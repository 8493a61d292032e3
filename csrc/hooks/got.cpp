#include "hooks/got.h"

#include <dlfcn.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <optional>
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

LoadedModule module_containing(const void* address) {
  std::optional<LoadedModule> found;
  visit_modules([&](const dl_phdr_info& info) {
    if (const LoadedModule module(info); module.contains(address)) found = module;
    return !found;
  });
  if (!found || found->dynamic == nullptr) {
    throw std::runtime_error("the interpreter is not linked to libc dynamically");
  }
  return *found;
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

// What the loader will put in a slot that is still unbound. The global scope comes first, as for a
// preloaded wrapper. But another version of the same library may be there, which the slot's own
// version would rule out.
void* lazily_bound_function(void* handle, const char* symbol) {
  void* own = dlsym(handle, symbol);
  void* global = dlsym(RTLD_DEFAULT, symbol);
  const auto library_of = [](void* function) {
    Dl_info info{};
    const std::string_view path = dladdr(function, &info) != 0 ? info.dli_fname : "";
    const std::string_view name = path.substr(path.rfind('/') + 1);
    return name.substr(0, name.find_first_of(".-"));
  };
  return global == nullptr || library_of(global) == library_of(own) ? own : global;
}

}  // namespace

LoadedModule::LoadedModule(const dl_phdr_info& info) : bias(info.dlpi_addr) {
  for (int i = 0; i < info.dlpi_phnum; ++i) {
    const Elf64_Phdr& segment = info.dlpi_phdr[i];
    const uintptr_t address = bias + segment.p_vaddr;
    if (segment.p_type == PT_DYNAMIC) dynamic = reinterpret_cast<Elf64_Dyn*>(address);
    if (segment.p_type != PT_LOAD) continue;
    start = std::min(start, address);
    end = std::max(end, address + segment.p_memsz);
  }
}

bool LoadedModule::contains(const void* address) const {
  const auto value = reinterpret_cast<uintptr_t>(address);
  return start <= value && value < end;
}

bool LoadedModule::needs(std::string_view prefix) const {
  for (const Elf64_Dyn* entry = dynamic; entry != nullptr && entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag != DT_NEEDED) continue;
    const std::string_view name = table<char>(DT_STRTAB) + entry->d_un.d_val;
    if (name.substr(0, prefix.size()) == prefix) return true;
  }
  return false;
}

uintptr_t LoadedModule::value(Elf64_Sxword tag) const {
  for (const Elf64_Dyn* entry = dynamic; entry->d_tag != DT_NULL; ++entry) {
    if (entry->d_tag == tag) return entry->d_un.d_val;
  }
  return 0;
}

void visit_modules(const std::function<bool(const dl_phdr_info&)>& visit) {
  auto* visitor = &visit;
  dl_iterate_phdr(
      [](dl_phdr_info* info, size_t, void* data) {
        return (**static_cast<decltype(visitor)*>(data))(*info) ? 0 : 1;
      },
      static_cast<void*>(&visitor));
}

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
    if (patch(address)) continue;
    throw std::system_error(errno, std::generic_category(), "mprotect of the interpreter's GOT");
  }
  return true;
}

bool ImportPatch::add(const LoadedModule& module, void* handle) {
  bool is_patched = false;
  for (void** address : find_slots(module, symbol_)) {
    const auto is_this = [&](const Slot& slot) { return slot.address == address; };
    if (std::any_of(slots_.begin(), slots_.end(), is_this)) continue;
    void* function = module.contains(*address) ? lazily_bound_function(handle, symbol_) : *address;
    if (function == nullptr || module.contains(function)) continue;
    if (*forward_ == nullptr) *forward_ = function;
    is_patched |= *forward_ == function && patch(address);
  }
  return is_patched;
}

bool ImportPatch::patch(void** address) {
  slots_.push_back({address, *address});
  if (write_slot(address, hook_)) return true;
  slots_.pop_back();
  return false;
}

void ImportPatch::remove() {
  const auto restored = [&](const Slot& slot) {
    return *slot.address == hook_ && write_slot(slot.address, slot.original);
  };
  slots_.erase(std::remove_if(slots_.begin(), slots_.end(), restored), slots_.end());
}

}  // namespace gilmon
