#include "recorder.h"

namespace gilmon {

Recorder::Recorder() {
  g_events.reset();
  g_marks.reset();
  g_blocks.reset();
  g_marks.last_step_ns = 0;
  g_marks.set_trainer(kCPython.own_thread_state());
  writer_thread_ = std::make_unique<Worker>("gilmon-writer", g_events.backlog_wakeup,
                                            [this] { return writer_turn(); });
  inspector_thread_ = std::make_unique<Worker>("gilmon-inspect", inspector_wakeup_,
                                               [this] { return inspector_.turn(); });
  if (gil_is_disabled()) return;
  sampler_thread_ = std::make_unique<Worker>("gilmon-sampler", g_events.wait_wakeup,
                                             [this] { return sampler_.turn(); });
  install_hooks(kCPython);
  CpuTimer::install_handler();
  g_marks.enabled = true;
}

Recorder::~Recorder() {
  g_marks.enabled = false;
  remove_hooks();
  sampler_thread_.reset();
  sampler_.finish();
  inspector_thread_.reset();
  writer_thread_.reset();
  CpuTimer::remove_handler();
  g_events.release_memory();
  g_marks.release_memory();
  g_blocks.release_memory();
}

void Recorder::abandon_after_fork() {
  mute_hooks();
  g_marks.enabled = false;
  CpuTimer::remove_handler();
}

int64_t Recorder::writer_turn() {
  const int64_t pause = writer_.turn();
  // A worker that outlives its parent's trace, or a run on a full disk, stops paying for events.
  const bool has_consumers = writer_.has_consumers();
  if (had_consumers_ != has_consumers) set_hooks_recording(has_consumers);
  had_consumers_ = has_consumers;
  return pause;
}

void Recorder::with_writer(const std::function<void(Writer&)>& job) {
  writer_thread_->call([&] {
    writer_turn();
    job(writer_);
    writer_turn();
  });
}

void Recorder::open_spool(const std::string& path, const std::string& preamble,
                          uint64_t size_limit) {
  with_writer([&](Writer& writer) { writer.open(path, preamble, size_limit); });
  inspector_thread_->call([&] { inspector_.catch_up(); });
  g_events.wait_wakeup.send();  // Blocks must not go on using the stack ids of an earlier spool.
}

void Recorder::flush() {
  // The first pass finds the threads, and the sampler's turn the last functions to name.
  with_writer([](Writer&) {});
  if (sampler_thread_) sampler_thread_->call([&] { sampler_.catch_up(); });
  inspector_thread_->call([&] { inspector_.catch_up(); });
  with_writer([](Writer&) {});
}

bool Recorder::close_spool(const std::string& path, const std::string& last_notes) {
  flush();
  bool whole = false;
  with_writer([&](Writer& writer) { whole = writer.close(path, last_notes); });
  return whole;
}

void Recorder::set_hang_after(int64_t nanoseconds) {
  if (sampler_thread_) {
    sampler_thread_->call([&] { sampler_.watchdog().set_hang_after(nanoseconds); });
  }
}

}  // namespace gilmon
