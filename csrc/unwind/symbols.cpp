#include "unwind/symbols.h"

#include <cxxabi.h>
#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cinttypes>
#include <cstring>
#include <map>

#include "cpython/python_frames.h"

namespace gilmon {
namespace {

// Another process may see other files than we do.
std::string path_of(const Module& module) {
  return module.owner.is_other() ? module.owner.path("root" + module.path) : module.path;
}

// Read with pread: a mapping would raise SIGBUS if the library were replaced meanwhile.
class ElfFile {
 public:
  explicit ElfFile(const Module& module)
      : descriptor_(open(path_of(module).c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
    const std::vector<Elf64_Ehdr> header = read<Elf64_Ehdr>(0, 1);
    if (header.empty() || std::memcmp(header.data(), &module.header, sizeof(Elf64_Ehdr)) != 0)
      return;
    sections_ = read<Elf64_Shdr>(module.header.e_shoff, module.header.e_shnum);
  }
  ~ElfFile() {
    if (descriptor_ >= 0) close(descriptor_);
  }
  ElfFile(const ElfFile&) = delete;
  ElfFile& operator=(const ElfFile&) = delete;

  // Fills in the name of each address that lies inside a function of known size.
  void name_addresses(std::map<uintptr_t, std::string>& names) const {
    for (const uint32_t type : {SHT_SYMTAB, SHT_DYNSYM}) {
      for (const Elf64_Shdr& table : sections_) {
        if (table.sh_type == type && table.sh_link < sections_.size()) return scan(table, names);
      }
    }
  }

 private:
  template <typename Entry>
  std::vector<Entry> read(uint64_t offset, size_t count) const {
    std::vector<Entry> entries(count);
    const ssize_t bytes =
        pread(descriptor_, entries.data(), count * sizeof(Entry), static_cast<off_t>(offset));
    entries.resize(bytes < 0 ? 0 : static_cast<size_t>(bytes) / sizeof(Entry));
    return entries;
  }

  void scan(const Elf64_Shdr& table, std::map<uintptr_t, std::string>& names) const {
    constexpr size_t kBatch = 4096, kMaxName = 4096;
    const uintptr_t lowest = names.begin()->first, highest = names.rbegin()->first;
    const size_t count = table.sh_size / sizeof(Elf64_Sym);
    for (size_t done = 0; done < count; done += kBatch) {
      const uint64_t offset = table.sh_offset + done * sizeof(Elf64_Sym);
      const std::vector<Elf64_Sym> batch = read<Elf64_Sym>(offset, std::min(kBatch, count - done));
      if (batch.empty()) return;
      for (const Elf64_Sym& symbol : batch) {
        const uintptr_t end = symbol.st_value + symbol.st_size;
        if (ELF64_ST_TYPE(symbol.st_info) != STT_FUNC || symbol.st_value > highest ||
            end <= lowest) {
          continue;
        }
        for (auto entry = names.lower_bound(symbol.st_value);
             entry != names.end() && entry->first < end; ++entry) {
          std::vector<char> text =
              read<char>(sections_[table.sh_link].sh_offset + symbol.st_name, kMaxName);
          text.push_back(0);
          // Of the aliases `munmap` and `__munmap`, people know the shorter.
          if (entry->second.empty() || std::strlen(text.data()) < entry->second.size()) {
            entry->second = text.data();
          }
        }
      }
    }
  }

  int descriptor_;
  std::vector<Elf64_Shdr> sections_;
};

std::string without_brackets(const std::string& name) {
  std::string result;
  int depth = 0;
  for (size_t i = 0; i < name.size(); ++i) {
    if (name.compare(i, 8, "operator") == 0) {
      // Its own brackets and angles are part of its name.
      size_t end =
          name.compare(i + 8, 2, "()") == 0 ? i + 10 : name.find_first_not_of("<>=-[]", i + 8);
      end = std::min(end, name.size());
      if (depth == 0) result.append(name, i, end - i);
      i = end - 1;
    } else if (std::strchr("<([", name[i]) != nullptr) {
      ++depth;
    } else if (std::strchr(">)]", name[i]) != nullptr) {
      depth = std::max(depth - 1, 0);
    } else if (depth == 0) {
      result += name[i];
    }
  }
  return result;
}

void erase_all(std::string& text, const std::string& part) {
  for (size_t at; (at = text.find(part)) != std::string::npos;) text.erase(at, part.size());
}

// Rust's older scheme looks like C++'s, and ends in "17h", sixteen digits of a hash and "E".
bool is_rust(const std::string& symbol) {
  const size_t hash = symbol.rfind("17h");
  return symbol.compare(0, 2, "_R") == 0 ||
         (symbol.compare(0, 3, "_ZN") == 0 && hash != std::string::npos &&
          symbol.find_first_not_of("0123456789abcdef", hash + 3) == hash + 19 &&
          symbol[hash + 19] == 'E');
}

}  // namespace

std::string short_name(const std::string& symbol) {
  if (is_rust(symbol)) return symbol;  // Left to whoever reads the spool.
  // .cold, .isra.0, .lto_priv.0, @GLIBC_2.2.5
  std::string plain = symbol.substr(0, symbol.find_first_of(".@", 1));
  if (plain.compare(0, 2, "_Z") != 0) return plain;
  const std::unique_ptr<char, void (*)(void*)> demangled(
      abi::__cxa_demangle(plain.c_str(), nullptr, nullptr, nullptr), std::free);
  if (demangled == nullptr) return plain;
  std::string name = demangled.get();
  erase_all(name, "(anonymous namespace)::");
  name = without_brackets(name);
  for (const char* qualifier : {" const", " &&", " &"}) erase_all(name, qualifier);
  name.erase(name.find_last_not_of(' ') + 1);
  const size_t return_type_end = name.rfind(' ', name.find("operator"));
  return return_type_end == std::string::npos ? name : name.substr(return_type_end + 1);
}

std::vector<Symbol> symbolize(const std::vector<NativeFrame>& frames) {
  std::map<const Module*, std::map<uintptr_t, std::string>> names;
  for (const NativeFrame& frame : frames) {
    names[frame.module.get()].try_emplace(frame.function - frame.module->bias);
  }
  for (auto& [module, addresses] : names) {
    if (module->is_file()) ElfFile(*module).name_addresses(addresses);
  }

  std::vector<Symbol> symbols;
  for (const NativeFrame& frame : frames) {
    const Module& module = *frame.module;
    const uintptr_t offset = frame.function - module.bias;
    Symbol symbol{module.is_file() ? short_name(names[&module][offset]) : module.path,
                  module.is_file() ? module.file_name() : "", module.is_interpreter};
    if (symbol.function.empty()) {
      char suffix[32];
      std::snprintf(suffix, sizeof suffix, "+0x%" PRIxPTR, offset);
      const char* builtin = builtin_function_name(frame.function - module.owner.shift);
      symbol.function = builtin != nullptr ? builtin : symbol.library + suffix;
    }
    symbols.push_back(std::move(symbol));
  }
  return symbols;
}

}  // namespace gilmon
