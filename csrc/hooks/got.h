// Redirects one module's calls to an imported function by patching its global offset table.
#pragma once

#include <atomic>
#include <vector>

namespace gilmon {

class ImportPatch {
 public:
  // `linked` is the function as our own module sees it, which fixes the symbol version.
  ImportPatch(const char* symbol, void* hook, void* linked, std::atomic<void*>* forward)
      : symbol_(symbol), hook_(hook), linked_(linked), forward_(forward) {}

  // Patches the module that contains `address_in_module`. Throws if it does not import the symbol.
  void install(const void* address_in_module);
  // False if it does not.
  bool install_if_imported(const void* address_in_module);
  void remove();

 private:
  struct Slot {
    void** address;
    void* original;
  };
  const char* symbol_;
  void* hook_;
  void* linked_;
  std::atomic<void*>* forward_;
  std::vector<Slot> slots_;
};

}  // namespace gilmon
