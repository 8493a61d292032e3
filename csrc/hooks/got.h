// Redirects a module's calls to an imported function by patching its global offset table.
#pragma once

#include <link.h>

#include <atomic>
#include <functional>
#include <string_view>
#include <vector>

namespace gilmon {

struct LoadedModule {
  explicit LoadedModule(const dl_phdr_info& info);
  bool contains(const void* address) const;
  // Whether the name of a library that it is linked to begins so.
  bool needs(std::string_view prefix) const;
  uintptr_t value(Elf64_Sxword tag) const;
  template <typename Entry>
  const Entry* table(Elf64_Sxword tag) const {
    // glibc relocates these pointers in place and musl does not.
    const uintptr_t address = value(tag);
    return reinterpret_cast<const Entry*>(address < bias ? address + bias : address);
  }

  uintptr_t bias = 0;
  uintptr_t start = UINTPTR_MAX;
  uintptr_t end = 0;
  const Elf64_Dyn* dynamic = nullptr;
};

// Goes on until `visit` returns false. It runs under a lock of the loader's.
void visit_modules(const std::function<bool(const dl_phdr_info&)>& visit);

class ImportPatch {
 public:
  // `linked` is the function as our own module sees it, which fixes the symbol version.
  ImportPatch(const char* symbol, void* hook, void* linked, std::atomic<void*>* forward)
      : symbol_(symbol), hook_(hook), linked_(linked), forward_(forward) {}

  // Patches the module that contains `address_in_module`. Throws if it does not import the symbol.
  void install(const void* address_in_module);
  // False if it does not.
  bool install_if_imported(const void* address_in_module);
  // Patches one more module, which `handle` keeps loaded for good. It is left alone if it does not
  // import the symbol, or if it takes that from another library than the first module did.
  bool add(const LoadedModule& module, void* handle);
  void remove();

 private:
  struct Slot {
    void** address;
    void* original;
  };
  bool patch(void** address);

  const char* symbol_;
  void* hook_;
  void* linked_;
  std::atomic<void*>* forward_;
  std::vector<Slot> slots_;
};

}  // namespace gilmon
