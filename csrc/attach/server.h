// The socket on which an armed process gives its recording to `gilmon attach` and `gilmon top`.
//
// A client sends "record\n" and is sent a spool, until it sends "stop\n". Anything else ends the
// connection. None of this needs the GIL, which may be stuck for good.
#pragma once

#include <array>

#include "recorder.h"

namespace gilmon {

class AttachServer {
 public:
  // `address` is abstract: there is no file to outlive a killed process. Throws std::system_error.
  AttachServer(std::shared_ptr<Recorder> recorder, std::string address, std::string preamble);
  ~AttachServer();
  AttachServer(const AttachServer&) = delete;
  AttachServer& operator=(const AttachServer&) = delete;

  void set_preamble(const std::string& preamble);
  // Closes the sockets in the child of a fork, and takes no lock. With the child's copies open, a
  // client would not see the recorded process end.
  void abandon_after_fork();

 private:
  // The writer thread only appends to this buffer, so that no slow client can hold it up.
  struct Backlog {
    std::mutex mutex;
    std::string bytes;
    bool has_overflowed = false;
  };
  class Stream;
  struct Client {
    enum class Stage { kNone, kArriving, kRecording, kLeaving } stage = Stage::kNone;
    Descriptor socket;
    std::string request;
    std::shared_ptr<Backlog> backlog;
    int64_t deadline_ns = 0;
  };

  void listen();
  void turn();
  void accept_client();
  bool receive(Client& client);
  bool send(Client& client);
  void start(Client& client);
  void stop(Client& client);
  void disconnect(Client& client);
  std::string name_of(const Client& client) const;

  const std::shared_ptr<Recorder> recorder_;
  const std::string address_;
  std::mutex mutex_;  // Guards the next two members.
  std::string preamble_;
  Descriptor listener_;
  int64_t lost_ns_ = 0;
  std::array<Client, 8> clients_;
  std::atomic<bool> is_closing_{false};
  Wakeup wakeup_;
  std::unique_ptr<Worker> thread_;
};

}  // namespace gilmon
