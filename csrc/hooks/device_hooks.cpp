#include "hooks/device_hooks.h"

#include <dlfcn.h>

#include <set>
#include <string>
#include <utility>

#include "hooks/device_queue.h"
#include "hooks/got.h"

namespace gilmon {
namespace {

// Every argument of these calls travels as whole words in the same way, and a dim3 as two.
using Word = uintptr_t;

enum class Role {
  kLaunch,
  // It launches, but may also take long for reasons of its own.
  kLibraryCall,
  // It returns at once, unless it has to wait for the work before it.
  kCopy,
  kCopyAndWait,
  kAskForDevice,
  kRecordEvent,
  kAwaitEvent,
  kAwaitStream,
  kAwaitDevice,
  kFree
};
constexpr int kNoStream = -1;

struct Call {
  const char* name;
  size_t words;
  Role role;
  int stream = kNoStream;  // Which of the words it is.
  bool has_grid = false;   // Its first words are a kernel and the size of its grid.
};

constexpr Call kCalls[] = {
    {"cudaLaunchKernel", 8, Role::kLaunch, 7, true},
    {"__cudaLaunchKernel", 8, Role::kLaunch, 7, true},
    {"cudaLaunchKernelExC", 3, Role::kLaunch},
    {"cudaMemsetAsync", 4, Role::kLaunch},
    {"cuLaunchKernel", 11, Role::kLaunch, 8, true},
    {"cudaGraphLaunch", 2, Role::kLibraryCall, 1},
    // These libraries reach the driver by no import. torch sets the stream before each use of one.
    {"cublasSetStream_v2", 2, Role::kLibraryCall, 1},
    {"cudnnSetStream", 2, Role::kLibraryCall, 1},
    {"cublasLtMatmul", 16, Role::kLaunch, 15},
    {"cudaMemcpyAsync", 5, Role::kCopy, 4},
    {"cudaGetDevice", 1, Role::kAskForDevice},
    {"cudaEventRecord", 2, Role::kRecordEvent, 1},
    {"cudaEventRecordWithFlags", 3, Role::kRecordEvent, 1},
    {"cudaEventSynchronize", 1, Role::kAwaitEvent},
    {"cudaStreamSynchronize", 1, Role::kAwaitStream, 0},
    {"cudaDeviceSynchronize", 0, Role::kAwaitDevice},
    {"cudaFree", 1, Role::kFree},

    {"hipLaunchKernel", 8, Role::kLaunch, 7, true},
    {"hipModuleLaunchKernel", 11, Role::kLaunch, 8, true},
    {"hipExtModuleLaunchKernel", 14, Role::kLaunch, 8, true},
    {"hipMemsetAsync", 4, Role::kLaunch},
    {"hipGraphLaunch", 2, Role::kLibraryCall, 1},
    {"hipMemcpyAsync", 5, Role::kCopy, 4},
    {"hipMemcpyWithStream", 5, Role::kCopyAndWait, 4},
    {"hipGetDevice", 1, Role::kAskForDevice},
    {"hipEventRecord", 2, Role::kRecordEvent, 1},
    {"hipEventRecordWithFlags", 3, Role::kRecordEvent, 1},
    {"hipEventSynchronize", 1, Role::kAwaitEvent},
    {"hipStreamSynchronize", 1, Role::kAwaitStream, 0},
    {"hipDeviceSynchronize", 0, Role::kAwaitDevice},
    {"hipFree", 1, Role::kFree},
};
constexpr size_t kCallCount = std::size(kCalls);

std::array<std::atomic<void*>, kCallCount> g_next{};

// Runs our own part of a hook, which may wake one of our threads by a system call.
template <typename Work>
auto keeping_errno(Work work) {
  struct Restore {
    int saved = errno;
    ~Restore() { errno = saved; }
  } restore;
  return work();
}

template <typename Next>
__attribute__((noinline)) int watched_launch(Next next) {
  DeviceWait wait = keeping_errno([] { return DeviceWait(); });
  const int result = next();
  keeping_errno([&] { g_device.end_watched_launch(wait); });
  return result;
}

template <typename Next>
int launch(Next next) {
  const uint64_t began = ticks();
  if (!g_device.launch(began)) return next();
  if (g_device.is_watched()) return watched_launch(next);
  const int result = next();
  if (ticks() - began >= DeviceQueue::kSlowTicks) g_device.note_slow_launch();
  return result;
}

void end_wait(DeviceWait& wait, Role role, Word first, Word stream, bool has_failed) {
  wait.end();
  if (role == Role::kCopy || role == Role::kCopyAndWait) g_device.end_copy(wait);
  if (has_failed || role == Role::kFree || role == Role::kCopy) return;
  role == Role::kAwaitEvent ? g_device.note_wait_for_event(wait, first)
                            : g_device.note_wait_for_stream(wait, stream);
}

template <size_t Index, typename... Words>
int hook(Words... words) {
  constexpr Call call = kCalls[Index];
  const auto next = [=] {
    return reinterpret_cast<int (*)(Words...)>(g_next[Index].load(std::memory_order_relaxed))(
        words...);
  };
  if (!g_blocks.recording.load(std::memory_order_relaxed)) return next();
  const Word arguments[] = {DeviceQueue::kAllStreams, words..., 0};
  const Word stream = arguments[1 + call.stream];
  if constexpr (call.role == Role::kLaunch || call.role == Role::kLibraryCall) {
    if (call.stream != kNoStream) g_device.launch_stream.store(stream, std::memory_order_relaxed);
    if constexpr (call.has_grid) g_device.note_shape(arguments[1], arguments[2]);
    if (call.role == Role::kLaunch) return launch(next);
    g_device.launch(ticks());
    return next();
  } else if constexpr (call.role == Role::kAskForDevice) {
    if (g_device.has_triton.load(std::memory_order_relaxed)) g_device.note_asking_for_the_device();
    return next();
  } else if constexpr (call.role == Role::kRecordEvent) {
    g_device.note_event(arguments[1], stream);
    return next();
  } else {
    if constexpr (call.role == Role::kCopy || call.role == Role::kCopyAndWait) {
      g_device.begin_copy(arguments[3]);
    }
    DeviceWait wait = keeping_errno([] { return DeviceWait(); });
    const int result = next();
    keeping_errno([&] { end_wait(wait, call.role, arguments[1], stream, result != 0); });
    return result;
  }
}

template <size_t Index, size_t... Word_>
ImportPatch patch_for(std::index_sequence<Word_...>) {
  int (*function)(decltype(Word{Word_})...) = hook<Index>;
  return {kCalls[Index].name, reinterpret_cast<void*>(function), nullptr, &g_next[Index]};
}

template <size_t... Index>
auto* make_patches(std::index_sequence<Index...>) {
  return new std::array<ImportPatch, kCallCount>{
      patch_for<Index>(std::make_index_sequence<kCalls[Index].words>())...};
}

// Never destroyed: other threads load libraries while the process exits.
auto* const g_patches = make_patches(std::make_index_sequence<kCallCount>());

struct Libraries {
  std::mutex mutex;
  bool are_followed = false;
  uint64_t loads = 0;
  std::set<std::string> seen;
};
Libraries* g_libraries = new Libraries;
std::atomic<bool> g_has_driver{false};

void* on_lookup(void* handle, const char* name);
std::atomic<void*> g_next_lookup{nullptr};
auto* const g_lookup_patch = new ImportPatch("dlsym", reinterpret_cast<void*>(on_lookup),
                                             reinterpret_cast<void*>(dlsym), &g_next_lookup);

bool is_named(std::string_view path, std::string_view prefix) {
  return path.substr(path.rfind('/') + 1, prefix.size()) == prefix;
}

void hook_new_libraries() {
  Libraries& libraries = *g_libraries;
  std::vector<std::pair<std::string, LoadedModule>> importers;
  const uint64_t loads_before = libraries.loads;
  visit_modules([&](const dl_phdr_info& info) {
    libraries.loads = info.dlpi_adds;
    if (libraries.loads == loads_before) return false;
    const std::string path = info.dlpi_name;
    if (!libraries.seen.insert(path).second) return true;
    if (is_named(path, "libcuda.") || is_named(path, "libamdhip")) g_has_driver = true;
    if (is_named(path, "cuda_utils") || is_named(path, "hip_utils")) {
      g_device.has_triton = true;
    }
    const LoadedModule module(info);
    const bool calls_a_device = module.needs("libcuda") || module.needs("libamdhip");
    // The runtime's own calls of the driver would count twice.
    if ((calls_a_device && !is_named(path, "libcuda")) || is_named(path, "_ctypes.")) {
      importers.emplace_back(path, module);
    }
    return true;
  });
  for (const auto& [path, module] : importers) {
    // This also waits until another thread has finished loading it.
    void* handle = dlopen(path.empty() ? nullptr : path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
    link_map* loaded = nullptr;
    if (handle == nullptr || dlinfo(handle, RTLD_DI_LINKMAP, static_cast<void*>(&loaded)) != 0 ||
        loaded->l_ld != module.dynamic) {
      continue;
    }
    if (is_named(path, "_ctypes.")) g_lookup_patch->add(module, handle);
    for (ImportPatch& patch : *g_patches) {
      if (patch.add(module, handle)) g_device.is_hooked = true;
    }
  }
  if (!importers.empty()) dlerror();
}

__attribute__((noinline)) void before_lookup() {
  const std::unique_lock lock(g_libraries->mutex, std::try_to_lock);
  if (lock && g_libraries->are_followed) keeping_errno(hook_new_libraries);
}

// Python looks a function up in each library that it has loaded, before it calls into that. The
// thread is then about to take the loader's lock anyway. A thread of ours could not: a fork would
// leave that lock held for good in the child.
void* on_lookup(void* handle, const char* name) {
  before_lookup();
  return reinterpret_cast<decltype(&dlsym)>(g_next_lookup.load())(handle, name);
}

}  // namespace

void install_device_hooks(const Interpreter& interpreter) {
  const std::lock_guard lock(g_libraries->mutex);
  g_libraries->are_followed = true;
  g_libraries->loads = 0;
  g_libraries->seen.clear();
  g_lookup_patch->install_if_imported(interpreter.address_in_module);
  hook_new_libraries();
}

void remove_device_hooks() {
  const std::lock_guard lock(g_libraries->mutex);
  g_libraries->are_followed = false;
  g_lookup_patch->remove();
  for (ImportPatch& patch : *g_patches) patch.remove();
}

void reset_device_hooks_after_fork() { g_libraries = new Libraries; }

bool uses_a_device() { return g_device.launches != 0 || (g_has_driver && !g_device.is_hooked); }

}  // namespace gilmon
