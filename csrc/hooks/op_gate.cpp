#include "hooks/op_gate.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <initializer_list>
#include <memory>
#include <mutex>
#include <stdexcept>
#include <string>
#include <utility>

#include "hooks/event_log.h"

namespace gilmon::op_gate {
namespace {

// What torch calls RecordFunction, ObserverContext, ProfilerStateBase and ThreadLocalDebugInfo.
struct Op;
struct Context {
  virtual ~Context() = default;
};
struct State;
struct Infos;

// at::RecordFunctionCallback, and an entry of a thread's list of them.
struct Callbacks {
  std::unique_ptr<Context> (*on_start)(const Op&);
  void (*on_end)(const Op&, Context*);
  double sampling_probability;
  bool scopes_and_needs[16];
};
struct Entry {
  Callbacks callbacks;
  bool enabled;
  uint64_t handle;
};
struct EntryList {
  const Entry* begin;
  const Entry* end;
  ptrdiff_t bytes() const {
    return reinterpret_cast<const char*>(end) - reinterpret_cast<const char*>(begin);
  }
};

// Null if the library is not loaded or has none of the names.
void* find(const char* library, std::initializer_list<const char*> names) {
  void* handle = dlopen(library, RTLD_LAZY | RTLD_NOLOAD);
  if (handle == nullptr) return nullptr;
  void* function = nullptr;
  for (const char* name : names) function = function != nullptr ? function : dlsym(handle, name);
  dlclose(handle);
  return function;
}

template <typename Function>
Function* torch_function(std::initializer_list<const char*> names) {
  void* function = find("libtorch_cpu.so", names);
  if (function == nullptr) throw std::runtime_error(std::string("torch lacks ") + *names.begin());
  return reinterpret_cast<Function*>(function);
}

#define GILMON_STATE_METHOD(suffix) "_ZN5torch8profiler4impl17ProfilerStateBase" suffix
struct Torch {
  const EntryList& (*own_entries)() =
      torch_function<const EntryList&()>({"_ZN2at24get_record_function_tls_Ev"});
  uint64_t (*add)(Callbacks) = torch_function<uint64_t(Callbacks)>(
      {"_ZN2at22addThreadLocalCallbackENS_22RecordFunctionCallbackE"});
  void (*remove)(uint64_t) = torch_function<void(uint64_t)>({"_ZN2at14removeCallbackEm"});
  void (*push_state)(std::shared_ptr<State>&&) = torch_function<void(std::shared_ptr<State>&&)>(
      {GILMON_STATE_METHOD("4pushEOSt10shared_ptrIS2_E")});
  // Later releases have dropped the argument, which says whether the state is a global one.
  std::shared_ptr<State> (*pop_state)(bool) = torch_function<std::shared_ptr<State>(bool)>(
      {GILMON_STATE_METHOD("3popEb"), GILMON_STATE_METHOD("3popEv")});
  void (*remove_own_callbacks)(State*) =
      torch_function<void(State*)>({GILMON_STATE_METHOD("14removeCallbackEv")});
  std::shared_ptr<Infos> (*own_infos)() =
      torch_function<std::shared_ptr<Infos>()>({"_ZN3c1020ThreadLocalDebugInfo7currentEv"});
  void (*set_own_infos)(std::shared_ptr<Infos>) = torch_function<void(std::shared_ptr<Infos>)>(
      {"_ZN3c1020ThreadLocalDebugInfo22_forceCurrentDebugInfoESt10shared_ptrIS0_E"});
};
#undef GILMON_STATE_METHOD

struct OpenOp {
  const Op* op;
  Context* context;
  uint32_t tid;
};

// Set once the layout has been checked. The gate's entry can outlive every window.
std::atomic<const Torch*> g_torch{nullptr};

struct Window {
  Callbacks profiler{};
  std::shared_ptr<State> state;
  std::shared_ptr<Infos> state_alone;
  uint64_t recorded = 0;
  uint64_t limit = 0;
  std::vector<uint64_t> switches;
  std::vector<OpenOp> open;

  bool is_muted() const { return switches.size() % 2 != 0; }

  void follow_limit() {
    if (is_muted() != (recorded >= limit)) switches.push_back(ticks());
  }
};

// The profiler's callbacks look for its state in a list that each thread has. That list is nearly
// always empty, and a ready one then saves an allocation. Its pointer owns nothing, which saves
// counting its references too.
class Lent {
 public:
  explicit Lent(const Window& window) : before_(g_torch.load()->own_infos()) {
    if (before_ == nullptr) {
      g_torch.load()->set_own_infos({before_, window.state_alone.get()});
    } else {
      g_torch.load()->push_state(std::shared_ptr<State>(window.state));
    }
  }
  ~Lent() { g_torch.load()->set_own_infos(std::move(before_)); }
  Lent(const Lent&) = delete;
  Lent& operator=(const Lent&) = delete;

 private:
  std::shared_ptr<Infos> before_;
};

// Never destroyed: ops run on other threads while the process exits. Whoever holds the mutex does
// not wait for the GIL.
std::mutex* g_mutex = new std::mutex;
Window* g_window = nullptr;

std::unique_ptr<Context> on_start(const Op& op);
void on_end(const Op& op, Context* context);

// The gate is in the lists of single threads, which torch hands on to its own. In the global list
// it would make torch allocate under a lock, which a fork would then often leave locked for good.
void enter_this_thread(const Window& window) {
  const Torch& torch = *g_torch;
  const EntryList entries = torch.own_entries();
  const auto is_ours = [](const Entry& entry) { return entry.callbacks.on_start == on_start; };
  if (std::any_of(entries.begin, entries.end, is_ours)) return;
  Callbacks ours = window.profiler;
  ours.on_start = on_start;
  ours.on_end = on_end;
  torch.add(ours);
}

// From then on this thread's ops cost nothing. False if the gate was not there.
bool leave_this_thread() {
  const Torch* torch = g_torch;
  if (torch == nullptr) return false;
  const EntryList entries = torch->own_entries();
  for (const Entry* entry = entries.begin; entry != entries.end; ++entry) {
    if (entry->callbacks.on_start != on_start) continue;
    torch->remove(entry->handle);
    return true;
  }
  return false;
}

std::unique_ptr<Context> on_start(const Op& op) {
  const std::lock_guard lock(*g_mutex);
  if (g_window != nullptr) g_window->follow_limit();
  if (g_window == nullptr || g_window->is_muted()) {
    leave_this_thread();
    return nullptr;
  }
  ++g_window->recorded;
  const Lent lent(*g_window);
  std::unique_ptr<Context> context = g_window->profiler.on_start(op);
  if (context != nullptr) g_window->open.push_back({&op, context.get(), current_tid()});
  return context;
}

void on_end(const Op& op, Context* context) {
  const std::lock_guard lock(*g_mutex);
  if (g_window == nullptr || context == nullptr) return;
  std::vector<OpenOp>& open = g_window->open;
  const auto found = std::find_if(open.rbegin(), open.rend(),
                                  [&](const OpenOp& other) { return other.context == context; });
  if (found == open.rend()) return;  // It began under a profiler whose events have been freed.
  open.erase(std::next(found).base());
  const Lent lent(*g_window);
  g_window->profiler.on_end(op, context);
}

// The child of a fork must not add to its parent's events. The forking thread leaves beforehand,
// because leaving takes a lock of torch's that the child may find locked.
void watch_forks() {
  static thread_local bool has_left = false;
  pthread_atfork([] { has_left = leave_this_thread(); },
                 [] {
                   const std::lock_guard lock(*g_mutex);
                   if (has_left && g_window != nullptr) enter_this_thread(*g_window);
                 },
                 [] {
                   g_mutex = new std::mutex;
                   g_window = nullptr;
                 });
}

}  // namespace

bool adopt(const std::function<void()>& start, uint64_t limit) {
  static const Torch torch;
  const ptrdiff_t bytes_before = torch.own_entries().bytes();
  start();
  const EntryList entries = torch.own_entries();
  if (entries.bytes() - bytes_before != sizeof(Entry)) return false;
  const Entry& entry = entries.end[-1];
  if (entry.callbacks.sampling_probability != 1.0 || !entry.enabled) return false;
  if (g_torch.exchange(&torch) == nullptr) watch_forks();

  auto window = std::make_unique<Window>();
  window->profiler = entry.callbacks;
  window->state = torch.pop_state(false);
  torch.remove_own_callbacks(window->state.get());
  std::shared_ptr<Infos> before = torch.own_infos();
  torch.set_own_infos(nullptr);
  torch.push_state(std::shared_ptr<State>(window->state));
  window->state_alone = torch.own_infos();
  torch.set_own_infos(std::move(before));
  window->limit = limit;
  enter_this_thread(*window);
  const std::lock_guard lock(*g_mutex);
  g_window = window.release();
  return true;
}

void set_limit(uint64_t limit) {
  const std::lock_guard lock(*g_mutex);
  if (g_window == nullptr) return;
  g_window->limit = limit;
  g_window->follow_limit();
  if (!g_window->is_muted()) enter_this_thread(*g_window);
}

uint64_t ops_recorded() {
  const std::lock_guard lock(*g_mutex);
  return g_window != nullptr ? g_window->recorded : 0;
}

std::vector<uint64_t> switches() {
  const std::lock_guard lock(*g_mutex);
  return g_window != nullptr ? g_window->switches : std::vector<uint64_t>{};
}

bool hand_back() {
  const std::lock_guard lock(*g_mutex);
  const std::unique_ptr<Window> window(std::exchange(g_window, nullptr));
  if (window == nullptr) return false;
  leave_this_thread();
  g_torch.load()->push_state(std::move(window->state));
  // Another thread's op may be changing as we read it, so that one stays without an end.
  for (auto op = window->open.rbegin(); op != window->open.rend(); ++op) {
    if (op->tid == current_tid()) window->profiler.on_end(*op->op, op->context);
  }
  return true;
}

}  // namespace gilmon::op_gate
