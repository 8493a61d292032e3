// The socket on which an armed process gives its recording to `gilmon attach` and `gilmon top`.
//
// A visitor says "record\n" and is sent a spool, until it says "stop\n". Anything else ends the
// visit. None of this needs the GIL, which may be stuck for good.
#pragma once

#include <array>

#include "recorder.h"

namespace gilmon {

class Door {
 public:
  // `address` is abstract: there is no file to outlive a killed process. Throws std::system_error.
  Door(std::shared_ptr<Recorder> recorder, std::string address, std::string preamble);
  ~Door();
  Door(const Door&) = delete;
  Door& operator=(const Door&) = delete;

  void set_preamble(const std::string& preamble);
  // Takes no lock. With the child's copies open, a visitor would not see its host end.
  void abandon_after_fork();

 private:
  // Filled by the writer, so that no visitor can hold that up.
  struct Backlog {
    std::mutex mutex;
    std::string bytes;
    bool has_overflowed = false;
  };
  class Stream;
  struct Visit {
    enum class Stage { kNone, kArriving, kRecording, kLeaving } stage = Stage::kNone;
    Descriptor socket;
    std::string said;
    std::shared_ptr<Backlog> backlog;
    int64_t deadline_ns = 0;
  };

  void listen();
  void turn();
  void admit();
  bool hear(Visit& visit);
  bool send(Visit& visit);
  void start(Visit& visit);
  void stop(Visit& visit);
  void dismiss(Visit& visit);
  std::string name_of(const Visit& visit) const;

  const std::shared_ptr<Recorder> recorder_;
  const std::string address_;
  std::mutex mutex_;  // For the next two.
  std::string preamble_;
  Descriptor listener_;
  int64_t lost_ns_ = 0;
  std::array<Visit, 8> visits_;
  std::atomic<bool> is_closing_{false};
  Wakeup wakeup_;
  std::unique_ptr<Worker> thread_;
};

}  // namespace gilmon
