#include "attach/server.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <system_error>

namespace gilmon {
namespace {

constexpr std::string_view kRecord = "record\n", kStop = "stop\n";
// A client has this long to say what it wants, and to take some of what it has been sent.
constexpr int64_t kTimeToAsk = 2 * kSecond, kTimeToRead = 20 * kSecond;
constexpr int64_t kTimeAtExit = 200 * kMillisecond;
constexpr size_t kMaxBacklog = 32 << 20;
constexpr int kSendingPeriodMs = 20;

bool is_same_user(int socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) return false;
  // In a user namespace, every user that it does not map has this id.
  constexpr uid_t kUnmapped = 65534;
  const bool is_known = peer.uid != kUnmapped ||
                        read_file("/proc/self/uid_map").find("4294967295") != std::string::npos;
  return is_known && peer.uid == geteuid();
}

}  // namespace

class AttachServer::Stream final : public Outlet {
 public:
  explicit Stream(std::shared_ptr<Backlog> backlog) : backlog_(std::move(backlog)) {}
  void append(std::string_view chunks) override {
    const std::lock_guard lock(backlog_->mutex);
    backlog_->has_overflowed |= backlog_->bytes.size() + chunks.size() > kMaxBacklog;
    if (!backlog_->has_overflowed) backlog_->bytes += chunks;
  }
  bool has_caught_up() const override { return is_wanted(); }
  bool is_wanted() const override { return !backlog_->has_overflowed; }

 private:
  std::shared_ptr<Backlog> backlog_;
};

AttachServer::AttachServer(std::shared_ptr<Recorder> recorder, std::string address,
                           std::string preamble)
    : recorder_(std::move(recorder)), address_(std::move(address)), preamble_(std::move(preamble)) {
  listen();
  if (listener_.get() < 0) throw std::system_error(errno, std::generic_category(), "socket");
  thread_ = std::make_unique<Worker>("gilmon-armed", wakeup_, [this] {
    if (!is_closing_) turn();
    // A flood of clients then costs a few percent of a core.
    return kMillisecond;
  });
}

AttachServer::~AttachServer() {
  is_closing_ = true;
  {
    const std::lock_guard lock(mutex_);
    shutdown(listener_.get(), SHUT_RDWR);  // Ends the poll.
  }
  thread_.reset();
  const int64_t deadline_ns = monotonic_ns() + kTimeAtExit;
  for (Client& client : clients_) {
    if (client.stage == Client::Stage::kRecording) stop(client);
    while (client.backlog && send(client) && monotonic_ns() < deadline_ns)
      wakeup_.wait(kMillisecond);
  }
}

void AttachServer::set_preamble(const std::string& preamble) {
  const std::lock_guard lock(mutex_);
  preamble_ = preamble;
}

void AttachServer::abandon_after_fork() {
  listener_.reset();
  for (Client& client : clients_) client.socket.reset();
}

void AttachServer::listen() {
  lost_ns_ = 0;
  listener_.reset(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
  sockaddr_un name{AF_UNIX, {}};
  const size_t length = address_.copy(name.sun_path + 1, sizeof name.sun_path - 1);
  const auto size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + length);
  const int number = listener_.get();
  if (number >= 0 && (bind(number, reinterpret_cast<sockaddr*>(&name), size) != 0 ||
                      ::listen(number, SOMAXCONN) != 0)) {
    const int error = errno;
    listener_.reset();
    errno = error;
  }
}

void AttachServer::turn() {
  std::vector<pollfd> watched;
  for (Client& client : clients_) {
    if (client.stage == Client::Stage::kNone) continue;
    if (receive(client) && send(client) && monotonic_ns() < client.deadline_ns) {
      short wanted = POLLIN;
      if (client.backlog) {
        const std::lock_guard lock(client.backlog->mutex);
        if (!client.backlog->bytes.empty()) wanted |= POLLOUT;
      }
      watched.push_back({client.socket.get(), wanted, 0});
    } else {
      disconnect(client);
    }
  }
  const int timeout_ms = watched.empty() ? kRestingInterval / kMillisecond : kSendingPeriodMs;
  {
    const std::lock_guard lock(mutex_);
    if (is_closing_) return;
    // A daemon closes every descriptor, and counts on the numbers of those that it opens next.
    if (listener_.get() < 0) {
      if (lost_ns_ == 0) lost_ns_ = monotonic_ns();
      if (monotonic_ns() - lost_ns_ >= kRestingInterval) listen();
    }
    watched.push_back({listener_.get(), POLLIN, 0});
  }
  poll(watched.data(), watched.size(), timeout_ms);
  if (watched.back().revents != 0) accept_client();
}

void AttachServer::accept_client() {
  const std::lock_guard lock(mutex_);
  const int number = accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (number < 0) return;
  Client* const free = std::find_if(clients_.begin(), clients_.end(), [](const Client& client) {
    return client.stage == Client::Stage::kNone;
  });
  if (free == clients_.end() || !is_same_user(number)) {
    close(number);
    return;
  }
  free->socket.reset(number);
  free->stage = Client::Stage::kArriving;
  free->deadline_ns = monotonic_ns() + kTimeToAsk;
}

// Returns false if the connection is over.
bool AttachServer::receive(Client& client) {
  char buffer[16];
  const ssize_t count = recv(client.socket.get(), buffer, sizeof buffer, 0);
  if (count <= 0) return count < 0 && errno == EAGAIN;
  if (client.stage == Client::Stage::kLeaving) return false;
  client.request.append(buffer, static_cast<size_t>(count));
  const bool is_arriving = client.stage == Client::Stage::kArriving;
  const std::string_view expected = is_arriving ? kRecord : kStop;
  if (client.request != expected)
    return expected.substr(0, client.request.size()) == client.request;
  client.request.clear();
  is_arriving ? start(client) : stop(client);
  return true;
}

// Returns false if the connection is over.
bool AttachServer::send(Client& client) {
  if (!client.backlog) return true;
  const std::lock_guard lock(client.backlog->mutex);
  std::string& bytes = client.backlog->bytes;
  size_t sent = 0;
  while (sent < bytes.size()) {
    const ssize_t count =
        ::send(client.socket.get(), &bytes[sent], bytes.size() - sent, MSG_NOSIGNAL);
    if (count < 0 && errno != EAGAIN) return false;
    if (count <= 0) break;
    sent += static_cast<size_t>(count);
  }
  bytes.erase(0, sent);
  if (sent != 0 || bytes.empty()) client.deadline_ns = monotonic_ns() + kTimeToRead;
  return !bytes.empty() ||
         (client.stage == Client::Stage::kRecording && !client.backlog->has_overflowed);
}

std::string AttachServer::name_of(const Client& client) const {
  return address_ + "/" + std::to_string(&client - clients_.data());
}

void AttachServer::start(Client& client) {
  client.backlog = std::make_shared<Backlog>();
  {
    const std::lock_guard lock(mutex_);
    client.backlog->bytes = spool_opening(preamble_);
  }
  client.stage = Client::Stage::kRecording;
  recorder_->open_spool(name_of(client), std::make_unique<Stream>(client.backlog));
  recorder_->on_client_attached();
}

void AttachServer::stop(Client& client) {
  client.stage = Client::Stage::kLeaving;
  const auto is_recording = [](const Client& other) {
    return other.stage == Client::Stage::kRecording;
  };
  if (!is_closing_) recorder_->on_client_leaving();
  if (std::none_of(clients_.begin(), clients_.end(), is_recording))
    recorder_->on_last_client_left();
  SafeMemory memory;
  const std::optional<GilState> gil = read_gil(memory);
  recorder_->close_spool(name_of(client), stop_note(ticks(), gil ? gil->switch_interval_ns : 0));
}

void AttachServer::disconnect(Client& client) {
  if (client.stage == Client::Stage::kRecording) stop(client);
  client.stage = Client::Stage::kNone;
  client.socket.reset();
  client.request.clear();
  client.backlog.reset();
}

}  // namespace gilmon
