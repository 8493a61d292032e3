// One running recording: the hooks and the three threads behind them.
#pragma once

#include "output/writer.h"
#include "sample/sampler.h"
#include "worker.h"

namespace gilmon {

class Recorder {
 public:
  // Both need the GIL. The constructor throws if the self-test fails.
  Recorder();
  ~Recorder();
  Recorder(const Recorder&) = delete;
  Recorder& operator=(const Recorder&) = delete;

  // Each of these waits for a background thread, which never needs the GIL.
  void open_spool(const std::string& name, std::unique_ptr<Outlet> spool);
  Encoder::Whereabouts close_spool(const std::string& name, const std::string& last_notes);
  void flush();
  // For a caller that has released the GIL since `released_after`. If the hooks did not see that,
  // something has cut them off, and the spools get a gap.
  void check_hooks(uint64_t released_after);
  std::vector<Symbol> names_of(const std::vector<NativeFrame>& frames);
  void set_hang_after(int64_t nanoseconds);
  // The attach server calls these when a client begins to record, when one is about to leave, and
  // when the last one has left.
  void on_client_attached();
  void on_client_leaving();
  void on_last_client_left();
  // Runs `job` on the writer thread, after it has drained the rings.
  void with_writer(const std::function<void(Writer&)>& job);

  // The child of a fork has none of our threads, and any of our locks may be held for good.
  static void abandon_after_fork();

  RecordQueue records;
  ThreadRegistry threads;
  // Why the pauses of a free-threaded interpreter are not recorded, if they are not.
  const char* pause_obstacle = nullptr;

 private:
  int64_t writer_turn();
  int64_t inspector_turn();
  void with_sampler(const std::function<void()>& job);

  Writer writer_{records, threads};
  Inspector inspector_{records, threads};
  Sampler sampler_{records, inspector_, threads};
  Wakeup inspector_wakeup_;
  std::atomic<bool> has_consumers_{false};
  std::unique_ptr<Worker> writer_thread_;
  std::unique_ptr<Worker> inspector_thread_;
  std::unique_ptr<Worker> sampler_thread_;
};

}  // namespace gilmon
