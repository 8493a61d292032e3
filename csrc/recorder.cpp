#include "recorder.h"

#include "cpython/free_threading.h"
#include "cpython/pause_self_test.h"
#include "hooks/device_hooks.h"
#include "hooks/device_queue.h"
#include "hooks/lock_hooks.h"

namespace gilmon {

Recorder::Recorder() {
  const Interpreter& interpreter = this_interpreter();
  const bool has_gil = interpreter.awaited == nullptr;
  g_events.reset();
  g_marks.reset(has_gil);
  g_blocks.reset();
  g_loops.long_turns.reset();
  if (!has_gil) g_pauses.reset();
  g_marks.last_step_ns = g_marks.usual_step_ns = 0;
  g_marks.is_heard = false;
  g_marks.set_trainer(kCPython.own_thread_state());
  writer_thread_ = std::make_unique<Worker>("gilmon-writer", g_events.backlog_wakeup,
                                            [this] { return writer_turn(); });
  inspector_thread_ = std::make_unique<Worker>("gilmon-inspect", inspector_wakeup_,
                                               [this] { return inspector_turn(); });
  sampler_thread_ = std::make_unique<Worker>("gilmon-sampler", g_events.wait_wakeup, [this] {
    return has_consumers_ ? sampler_.turn() : sampler_.rest();
  });
  install_hooks(interpreter);
  install_device_hooks(interpreter);
  if (!has_gil) pause_obstacle = test_pauses();
  if (pause_obstacle != nullptr) stop_following_pauses();
  CpuTimer::install_handler();
  g_marks.enabled = true;
}

Recorder::~Recorder() {
  g_marks.enabled = false;
  remove_hooks();
  remove_device_hooks();
  sampler_thread_.reset();
  sampler_.finish();
  inspector_thread_.reset();
  writer_thread_.reset();
  remove_loop_hooks();
  CpuTimer::remove_handler();
  g_events.release_memory();
  g_marks.release_memory();
  g_blocks.release_memory();
  g_pauses.release_memory();
}

void Recorder::abandon_after_fork() {
  mute_hooks();
  reset_device_hooks_after_fork();
  reset_loop_hooks_after_fork();
  CpuTimer::remove_handler();
}

int64_t Recorder::writer_turn() {
  const int64_t delay = writer_.turn();
  // An armed process that nobody has asked pays for no events. Nor does a worker that outlives its
  // parent's trace.
  const bool has_consumers = writer_.has_consumers();
  if (has_consumers_ != has_consumers) {
    if (has_consumers) g_device.reset();
    set_hooks_recording(has_consumers);
    if (has_consumers) forget_loops();
    g_loops.recording = has_consumers;
    g_marks.is_heard = has_consumers_ = has_consumers;
    g_events.wait_wakeup.send();
    inspector_wakeup_.send();
  }
  if (has_consumers) return delay;
  writer_.encoder.forget_who_holds_and_waits();
  return kRestingInterval;
}

int64_t Recorder::inspector_turn() {
  if (has_consumers_) return inspector_.turn();
  inspector_.forget_ended_threads();
  return kRestingInterval;
}

void Recorder::with_sampler(const std::function<void()>& job) { sampler_thread_->call(job); }

void Recorder::with_writer(const std::function<void(Writer&)>& job) {
  writer_thread_->call([&] {
    writer_turn();
    job(writer_);
    writer_turn();
  });
}

void Recorder::open_spool(const std::string& name, std::unique_ptr<Outlet> spool) {
  with_writer([&](Writer& writer) { writer.encoder.open(name, std::move(spool)); });
  inspector_thread_->call([&] { inspector_.catch_up(); });
  g_events.wait_wakeup.send();  // Blocks must not go on using the stack ids of an earlier spool.
}

void Recorder::flush() {
  // The first pass finds the threads, and the sampler's turn the last functions to name.
  with_writer([](Writer&) {});
  with_sampler([&] { sampler_.catch_up(); });
  inspector_thread_->call([&] { inspector_.catch_up(); });
  with_writer([](Writer&) {});
}

void Recorder::check_hooks(uint64_t released_after) {
  if (gil_is_disabled() || g_events.last_ticks() >= released_after) return;
  with_writer([](Writer& writer) { writer.thread(kGap); });
}

Encoder::Whereabouts Recorder::close_spool(const std::string& name, const std::string& last_notes) {
  flush();
  Encoder::Whereabouts closed;
  with_writer([&](Writer& writer) { closed = writer.encoder.close(name, last_notes); });
  return closed;
}

std::vector<Symbol> Recorder::names_of(const std::vector<NativeFrame>& frames) {
  std::vector<Symbol> symbols;
  if (!frames.empty()) inspector_thread_->call([&] { symbols = inspector_.names_of(frames); });
  return symbols;
}

void Recorder::set_hang_after(int64_t nanoseconds) {
  with_sampler([&] { sampler_.watchdog().set_hang_after(nanoseconds); });
}

void Recorder::on_client_attached() {
  const uint32_t leader = g_marks.last_step_ns != 0 ? g_marks.trainer_tid.load() : getpid();
  with_sampler([&] { sampler_.standstill().begin(leader); });
}

void Recorder::on_client_leaving() {
  with_writer([](Writer&) {});  // Which threads have been active.
  with_sampler([&] { sampler_.conclude_standstill(); });
}

void Recorder::on_last_client_left() {
  with_sampler([&] { sampler_.standstill().end(); });
}

}  // namespace gilmon
