// gilmon._native. The only file that sees pybind11; gilmon/_native.pyi documents the functions.
#include <pybind11/pybind11.h>

#include <utility>

#include "attach/outside_recorder.h"
#include "attach/server.h"
#include "channel.h"
#include "cpython/callbacks.h"
#include "cpython/calls.h"
#include "cpython/free_threading.h"
#include "hooks/device_queue.h"
#include "hooks/hold_watch.h"
#include "hooks/lock_hooks.h"
#include "hooks/op_gate.h"
#include "hooks/parking.h"
#include "os/hidden_child.h"
#include "recorder.h"

namespace py = pybind11;

namespace gilmon {
namespace {

// What any thread may reach, with no GIL between them. Nobody waits for the interpreter while
// holding the mutex.
struct Running {
  std::mutex mutex;
  std::shared_ptr<Recorder> recorder;  // Calls in flight hold a copy.
  std::atomic<AttachServer*> server{nullptr};
  int server_users = 0;
};
// Never destroyed at exit, when joining threads is no longer safe.
Running* g_running = new Running;

std::shared_ptr<Recorder> running_recorder() {
  const std::lock_guard lock(g_running->mutex);
  return g_running->recorder;
}

// For brief work, which is dropped if nothing records.
template <typename Work>
void if_recording(Work work) {
  const std::lock_guard lock(g_running->mutex);
  if (g_running->recorder != nullptr) work(*g_running->recorder);
}

void after_fork_in_child() {
  const Running* parents = std::exchange(g_running, new Running);
  if (AttachServer* server = parents->server) server->abandon_after_fork();
  forget_interruption();
  reset_lock_hooks_after_fork();
  g_marks.clear_after_fork();
  if (parents->recorder != nullptr) Recorder::abandon_after_fork();
}

// Not py::gil_scoped_release: taking the GIL back can end a daemon thread by forced unwinding,
// which must not start in a destructor.
template <typename Work>
void without_gil(Work work) {
  std::exception_ptr error;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  PyEval_RestoreThread(state);
  if (error) std::rethrow_exception(error);
}

template <typename Work>
void with_recorder(Work work) {
  const std::shared_ptr<Recorder> recorder = running_recorder();
  if (recorder == nullptr) throw std::runtime_error("not recording");
  without_gil([&] { work(*recorder); });
}

template <typename Work>
void with_writer(Work work) {
  with_recorder([&](Recorder& recorder) { recorder.with_writer(work); });
}

py::dict to_dict(const Totals& totals) {
  using namespace pybind11::literals;
  return py::dict("held_ns"_a = totals.held_ns, "waited_ns"_a = totals.waited_ns,
                  "max_wait_ns"_a = totals.max_wait_ns, "acquisitions"_a = totals.acquisitions,
                  "waits"_a = totals.waits, "team_waited_ns"_a = totals.team_waited_ns);
}

template <typename Numbers>
py::list to_list(const Numbers& numbers) {
  py::list list;
  for (const auto number : numbers) list.append(number);
  return list;
}

// Names from the program and the kernel need not be UTF-8, so they go as bytes.
py::tuple read_totals(bool ends_survey) {
  using namespace pybind11::literals;
  Cumulative totals;
  std::vector<Symbol> symbols;
  with_recorder([&](Recorder& recorder) {
    recorder.with_writer([&](Writer& writer) {
      std::optional<Tally>& tally = ends_survey ? writer.survey : writer.tally;
      if (tally) totals = tally->cumulative();
      if (ends_survey) tally.reset();
    });
    if (totals.threads.empty()) throw std::runtime_error("no monitor is running");
    std::vector<NativeFrame> frames;
    for (HolderRow& row : totals.holders) {
      if (ends_survey) row.example.native.clear();  // Naming them would pause the trainer.
      frames.insert(frames.end(), row.example.native.begin(), row.example.native.end());
    }
    symbols = recorder.names_of(frames);
  });
  py::list threads, holders;
  for (const ThreadTotals& thread : totals.threads) {
    threads.append(py::dict("tid"_a = thread.tid, "name"_a = py::bytes(thread.name),
                            "threads"_a = thread.threads, "is_victim"_a = thread.is_victim,
                            "totals"_a = to_dict(thread.totals),
                            "ended_waits"_a = to_list(thread.ended_waits)));
  }
  auto symbol = symbols.begin();
  for (const HolderRow& row : totals.holders) {
    const Sighting& example = row.example;
    py::list native;
    for (const NativeFrame& frame : example.native) {
      native.append(py::make_tuple(py::bytes(symbol->function), py::bytes(symbol->library),
                                   symbol->in_interpreter, py::bytes(frame.module->path)));
      ++symbol;
    }
    py::list columns;
    if (const auto& known = example.columns) {
      for (const uint32_t column : {known->start, known->more_lines, known->end})
        columns.append(column);
    }
    holders.append(py::dict(
        "columns"_a = columns, "name"_a = py::bytes(row.name), "tids"_a = to_list(row.tids),
        "stack"_a = py::bytes(example.stack ? *example.stack : ""), "native"_a = native,
        "syscall"_a = syscall_name(example.syscall), "kind"_a = example.sample.kind,
        "signs"_a = example.sample.signs, "followed"_a = row.followed, "stayed"_a = row.stayed,
        "caused_ns"_a = row.cost.caused_ns, "held_ns"_a = row.cost.held_ns,
        "max_hold_ns"_a = row.cost.max_hold_ns, "holds"_a = row.cost.holds));
  }
  return py::make_tuple(threads, holders, g_events.dropped());
}

// An address inside the file that has this module's code.
const void* inside(const py::module_& module) {
  const void* definition = PyModule_GetDef(module.ptr());
  if (definition == nullptr) throw std::runtime_error("it is not a compiled module");
  return definition;
}

void bind_lifecycle(py::module_& module) {
  module.def("start", [] {
    if (PyInterpreterState_Get() != PyInterpreterState_Main()) {
      throw std::runtime_error("subinterpreters are not supported; record from the main one");
    }
    if (running_recorder() != nullptr) return;
    auto recorder = std::make_shared<Recorder>();
    const std::lock_guard lock(g_running->mutex);
    g_running->recorder = std::move(recorder);
  });
  module.def("stop", [] {
    stop_calls();
    std::shared_ptr<Recorder> recorder;
    if_recording([&](Recorder&) { recorder = std::move(g_running->recorder); });
    if (recorder != nullptr) return;
    remove_hooks();  // Inherited through a fork.
    remove_loop_hooks();
  });
  module.def("set_hang_after", [](int64_t nanoseconds) {
    with_recorder([&](Recorder& recorder) { recorder.set_hang_after(nanoseconds); });
  });
  module.def("print_uncaught", [](const py::object& error) {
    PyObject* traceback = PyException_GetTraceback(error.ptr());
    PyErr_Restore(Py_NewRef(Py_TYPE(error.ptr())), Py_NewRef(error.ptr()), traceback);
    PyErr_Print();
  });
  module.def("capabilities", [] {
    using namespace pybind11::literals;
    const char* obstacle = CpuTimer::obstacle();
    PyInterpreterState* first = PyInterpreterState_Head();
    const char* pause_obstacle = nullptr;
    if_recording([&](Recorder& recorder) { pause_obstacle = recorder.pause_obstacle; });
    return py::dict("gil_disabled"_a = can_do_without_gil(),
                    "pause_obstacle"_a = pause_obstacle != nullptr ? pause_obstacle : "",
                    "cycle_counter"_a = g_use_cycle_counter,
                    "cpu_stack_obstacle"_a = obstacle != nullptr ? obstacle : "",
                    "syscalls"_a = ThreadStateReader::can_see_syscalls(),
                    "scheduler"_a = scheduler_times(current_tid()).has_value(),
                    "subinterpreters"_a = PyInterpreterState_Next(first) != nullptr);
  });
}

// As `with_recorder`, for work that ends a recording or a part of one.
template <typename Work>
void with_checked_recorder(Work work) {
  const uint64_t before_release = ticks();
  with_recorder([&](Recorder& recorder) {
    recorder.check_hooks(before_release);
    work(recorder);
  });
}

Command to_command(const py::handle& pair) {
  Command command;
  for (const py::handle word : pair[py::int_(0)]) {
    command.arguments.push_back(word.cast<std::string>());
  }
  for (const py::handle word : pair[py::int_(1)]) {
    command.environment.push_back(word.cast<std::string>());
  }
  return command;
}

// This keeps the GIL and runs no bytecode, so no other thread and no signal handler gets a turn.
void end_childs_spools(Recorder& recorder, const py::list& final_writes) {
  recorder.flush();
  SafeMemory memory;
  const std::string stop =
      stop_note(ticks(), read_gil(memory).value_or(GilState{}).switch_interval_ns);
  recorder.with_writer([&](Writer& writer) { writer.encoder.add_to_childs_spools(stop); });
  for (const py::handle final_write : final_writes) {
    std::string folder;
    const auto name = final_write[py::int_(0)].cast<std::string>();
    recorder.with_writer([&](Writer& writer) { folder = writer.encoder.locate(name).path; });
    if (folder.empty()) continue;
    folder.resize(folder.rfind('/'));
    if (has_ended(final_write[py::int_(1)].cast<pid_t>()) ||
        read_file(folder + "/manifest").find("is_orphaned") != std::string::npos) {
      Command command = to_command(final_write[py::int_(2)]);
      command.environment.push_back("GILMON_SPOOL_FOLDER=" + folder);
      HiddenChild().start(command, -1);
    }
  }
}

void bind_spools(py::module_& module) {
  module.def("open_spool", [](const std::string& path, const std::string& preamble, uint64_t limit,
                              bool rolls, const std::string& refuge, const std::string& manifest,
                              pid_t owner) {
    with_recorder([&](Recorder& recorder) {
      recorder.open_spool(path, std::make_unique<Spool>(path, preamble, Spool::Limit{limit, rolls},
                                                        Rescue{refuge, manifest, owner}));
    });
  });
  module.def("locate_spool", [](const std::string& name) {
    Encoder::Whereabouts found;
    with_writer([&](Writer& writer) { found = writer.encoder.locate(name); });
    return py::make_tuple(py::bytes(found.path), found.has_caught_up);
  });
  module.def("close_spool", [](const std::string& name, const std::string& last_notes) {
    Encoder::Whereabouts closed;
    with_checked_recorder(
        [&](Recorder& recorder) { closed = recorder.close_spool(name, last_notes); });
    return py::make_tuple(py::bytes(closed.path), closed.has_caught_up);
  });
  module.def("flush", [] { with_checked_recorder([](Recorder& recorder) { recorder.flush(); }); });
  module.def("exit_recorded", [](const py::object& exit, const py::list& final_writes,
                                 const py::args& arguments, const py::kwargs& keywords) {
    // With no GIL, a second thread could otherwise end the process with its own status.
    static std::atomic<pid_t> exiting{0};
    while (exiting.exchange(getpid()) == getpid()) without_gil([] { usleep(1000); });
    if (const auto recorder = running_recorder()) end_childs_spools(*recorder, final_writes);
    PyObject* result = PyObject_Call(exit.ptr(), arguments.ptr(), keywords.ptr());
    exiting = 0;
    if (result == nullptr) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  });
  module.def("wall_offset", [] {
    const ClockReading now = read_clocks();
    return now.unix_ns - now.monotonic_ns;
  });
}

void bind_records(py::module_& module) {
  module.def("ticks", &ticks);
  module.def("add_notes", [](const std::string& lines) {
    if_recording([&](Recorder& recorder) { recorder.records.add_lines(lines); });
  });
  module.def("add_lasting_notes", [](const std::string& lines) {
    if_recording([&](Recorder& recorder) { recorder.records.add_lasting(lines); });
  });
  module.def("needs_gil", [](const py::object& imported) { return needs_gil(imported.ptr()); });
  module.def("name_thread", [](uint32_t tid, const std::string& name, bool is_new) {
    if_recording([&](Recorder& recorder) {
      recorder.records.add(recorder.threads.set_name(tid, name, is_new));
    });
  });
  module.def("mark", [](uint32_t kind, uint32_t value) {
    g_marks.record(static_cast<MarkKind>(kind), value);
  });
  module.def("mark_run_queue", [] {
    if (!g_marks.is_heard) return;
    if (const auto times = scheduler_times(current_tid())) {
      g_marks.record(kRunQueue, static_cast<uint32_t>(times->run_queue_ns / 1000));
    }
  });
  module.def("as_method", [](const py::object& function) {
    auto method = py::reinterpret_steal<py::object>(PyInstanceMethod_New(function.ptr()));
    if (!method) throw py::error_already_set();
    return method;
  });
  module.def("frozen_instances", [](const py::type& type) {
    py::list instances;
    for (void* object : instances_beside(type.ptr())) {
      instances.append(py::handle(static_cast<PyObject*>(object)));
    }
    return instances;
  });
  module.def("watch_asyncio", [](const py::module_& select, const py::module_& socket,
                                 const py::object& run_once) {
    if_recording([&](Recorder&) { watch_asyncio(inside(select), inside(socket), run_once.ptr()); });
  });
  module.def("watch_uvloop", [](const py::module_& loop) {
    if_recording([&](Recorder&) { watch_uvloop(inside(loop)); });
  });
  module.def("start_calls",
             [] { if_recording([](Recorder& recorder) { start_calls(recorder.records); }); });
  module.def("stop_calls", &stop_calls);
  module.def("chain_profile_functions", &chain_profile_functions);
  module.def("unchain_profile_functions", &unchain_profile_functions);
  if (PyModule_AddFunctions(module.ptr(), g_monitoring_callbacks) != 0 ||
      PyModule_AddFunctions(module.ptr(), g_callbacks) != 0) {
    throw py::error_already_set();
  }
}

void bind_threads(py::module_& module) {
  module.def("start_thread", [](const std::string& name, const py::object& function) {
    return start_python_thread(name, function.ptr());
  });
  module.def("thread_ident", &PyThread_get_thread_ident);
  py::class_<Channel>(module, "Channel", py::module_local())
      .def(py::init<bool>())
      .def("wake", [](Channel& self) { self.wakeup->send(); })
      .def("wait", [](Channel& self, double seconds) {
        without_gil([&] { self.wait(static_cast<int64_t>(seconds * kSecond)); });
      });
  py::class_<HiddenChild>(module, "HiddenChild", py::module_local())
      .def(py::init<>())
      .def("is_running", &HiddenChild::is_running)
      .def("start", [](HiddenChild& self, const py::tuple& words, int output) {
        const Command command = to_command(words);
        int error = 0;
        without_gil([&] { error = self.start(command, output); });
        return error;
      });
  module.def("set_probe", [](uint32_t tid) { hold_watch::g_probe_tid = tid; });
  module.def("watch_holds", [] {
    std::vector<hold_watch::LongHold> holds;
    without_gil([&] { holds = hold_watch::watch(); });
    py::list found;
    for (const auto& hold : holds)
      found.append(py::make_tuple(hold.tid, hold.proven_ns, hold.seen_at_ns));
    return found;
  });
  module.def("sleep", [](double seconds) {
    without_gil([&] { Wakeup().wait(static_cast<int64_t>(seconds * kSecond)); });
  });
}

// Each hand-over is one call, so that no signal handler's exception can come between its halves.
void bind_op_gate(py::module_& module) {
  module.def("start_profiler", [](const py::object& prepare, const py::object& enable,
                                  const py::object& disable, uint64_t limit) {
    const auto start = [&] {
      prepare();
      enable();
    };
    if (op_gate::adopt(start, limit)) return;
    disable();
    throw std::runtime_error("its callbacks are not laid out as gilmon expects");
  });
  module.def("stop_profiler", [](const py::object& disable, const py::object& path) {
    if (!op_gate::hand_back()) return false;
    disable().attr("save")(path);
    return true;
  });
  module.def("limit_ops", &op_gate::set_limit);
  module.def("ops_recorded", &op_gate::ops_recorded);
  module.def("profiler_switches", [] {
    py::list times;
    for (const uint64_t when : op_gate::switches()) times.append(when);
    return times;
  });
}

void bind_live_data(py::module_& module) {
  module.def("start_tally", [](uint32_t tid, int64_t threshold_ns, const Channel& channel) {
    with_recorder([&](Recorder& recorder) {
      recorder.with_writer([&](Writer& writer) {
        writer.tally.emplace(writer.encoder.scale, recorder.threads, tid, threshold_ns,
                             channel.wakeup);
      });
    });
  });
  module.attr("WAIT_BOUNDS_US") = to_list(kWaitBoundsUs);
  module.def("read_totals", [] { return read_totals(false); });
  module.def("take_tally", [] {
    std::pair<Totals, Totals> totals;
    with_writer([&](Writer& writer) {
      if (writer.tally) totals = writer.tally->take();
    });
    return py::make_tuple(to_dict(totals.first), to_dict(totals.second), g_events.dropped());
  });
  module.def("take_long_wait", [] {
    int64_t seen = 0;
    with_writer([&](Writer& writer) {
      if (writer.tally) seen = std::exchange(writer.tally->long_wait_ns, 0);
    });
    return seen;
  });
  module.def("stop_tally", [] { with_writer([](Writer& writer) { writer.tally.reset(); }); });
  module.def("start_feed", [](uint32_t listener_tid, const Channel& channel) {
    with_writer([&](Writer& writer) {
      writer.feed.emplace(writer.encoder.scale, listener_tid, channel.wakeup);
    });
  });
  module.def("take_feed", [](uint32_t listener_tid, bool last) {
    std::vector<FeedEvent> events;
    uint64_t dropped = 0;
    with_writer([&](Writer& writer) {
      if (!writer.feed || writer.feed->listener_tid() != listener_tid) return;
      events = writer.feed->take();
      dropped = writer.feed->dropped() + g_events.dropped();
      if (last) writer.feed.reset();
    });
    const auto* bytes = reinterpret_cast<const char*>(events.data());
    return py::make_tuple(py::bytes(bytes, events.size() * sizeof(FeedEvent)), dropped);
  });
}

std::vector<uint32_t> to_tids(const py::list& list) {
  std::vector<uint32_t> tids;
  for (const py::handle tid : list) tids.push_back(tid.cast<uint32_t>());
  return tids;
}

void bind_experiments(py::module_& module) {
  module.def("start_survey", [] {
    const uint32_t tid = current_tid();
    with_recorder([&](Recorder& recorder) {
      recorder.with_writer([&](Writer& writer) {
        writer.survey.emplace(writer.encoder.scale, recorder.threads, tid, INT64_MAX, nullptr);
      });
    });
  });
  module.def("end_survey", [] { return read_totals(true); });
  module.def("start_parking", [] { parking::start(kCPython.address_in_module); });
  module.def("stop_parking", &parking::stop);
  module.def("choose_parked", [](const py::list& suspects, const py::list& idle) {
    parking::hold(to_tids(suspects), to_tids(idle));
  });
  module.def("keep_parked", &parking::renew);
  module.def("rests_of", &parking::rests_of);
  module.def("device_progress", [] {
    return py::make_tuple(g_device.launches.load(), g_device.meetings.load(), g_device.lead.load());
  });
}

void bind_attaching(py::module_& module) {
  module.def("open_attach_server", [](const std::string& address, const std::string& preamble) {
    Running& running = *g_running;
    const std::lock_guard lock(running.mutex);
    if (running.recorder == nullptr) throw std::runtime_error("not recording");
    if (running.server == nullptr)
      running.server = new AttachServer(running.recorder, address, preamble);
    ++running.server_users;
  });
  module.def("set_attach_preamble", [](const std::string& preamble) {
    const std::lock_guard lock(g_running->mutex);
    if (AttachServer* server = g_running->server) server->set_preamble(preamble);
  });
  module.def("close_attach_server", [] {
    std::unique_lock lock(g_running->mutex);
    int& users = g_running->server_users;
    if (users > 0) --users;  // A forked child closes what it inherited.
    if (users > 0) return;
    AttachServer* server = g_running->server.exchange(nullptr);
    lock.unlock();
    without_gil([&] { delete server; });
  });
  module.def("interpreter_address",
             [] { return reinterpret_cast<uintptr_t>(kCPython.address_in_module); });

  using Outside = OutsideRecorder;
  py::class_<Outside>(module, "OutsideRecorder", py::module_local())
      .def(py::init([](pid_t pid, int memory, int64_t shift, bool is_nested, bool has_our_libc) {
        if (!knows_the_gil()) {
          install_hooks(this_interpreter());  // Its self-test finds the GIL.
          remove_hooks();
        }
        learn_runtime();
        const Target target{pid, static_cast<uintptr_t>(shift), memory, is_nested};
        return std::make_unique<Outside>(target, has_our_libc);
      }))
      .def("open_spool",
           [](Outside& self, const std::string& path, const std::string& preamble) {
             without_gil([&] { self.open_spool(path, preamble); });
           })
      .def("close_spool",
           [](Outside& self, const std::string& path) {
             without_gil([&] { self.close_spool(path); });
           })
      .def("was_running", &Outside::was_running)
      .def("has_ended", &Outside::has_ended)
      .def("switch_interval_ns", &Outside::switch_interval_ns)
      .def("argument", [](Outside& self, const std::string& function, const std::string& name) {
        std::optional<uint32_t> number;
        without_gil([&] { number = self.argument(function, name); });
        return number ? py::object(py::int_(*number)) : py::object(py::none());
      });
}

}  // namespace
}  // namespace gilmon

// Declared GIL-free, or importing gilmon would turn a free-threaded interpreter's GIL on.
PYBIND11_MODULE(checked_native, module, py::mod_gil_not_used()) {
  gilmon::choose_clock();
  pthread_atfork(gilmon::parking::let_go, nullptr, gilmon::after_fork_in_child);
  gilmon::bind_lifecycle(module);
  gilmon::bind_spools(module);
  gilmon::bind_records(module);
  gilmon::bind_threads(module);
  gilmon::bind_op_gate(module);
  gilmon::bind_live_data(module);
  gilmon::bind_experiments(module);
  gilmon::bind_attaching(module);
}

// Before Python 3.12, pybind11's own start-up deadlocks in a subinterpreter.
extern "C" __attribute__((visibility("default"))) PyObject* PyInit__native() {
  if (PyInterpreterState_Get() == PyInterpreterState_Main()) return PyInit_checked_native();
  PyErr_SetString(PyExc_ImportError, "subinterpreters are not supported");
  return nullptr;
}
