#include "attach/door.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <system_error>

namespace gilmon {
namespace {

constexpr std::string_view kRecord = "record\n", kStop = "stop\n";
// For a visitor to say what it wants, and to take some of what it has been sent.
constexpr int64_t kTimeToSpeak = 2 * kSecond, kTimeToRead = 20 * kSecond;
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

class Door::Stream final : public Outlet {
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

Door::Door(std::shared_ptr<Recorder> recorder, std::string address, std::string preamble)
    : recorder_(std::move(recorder)), address_(std::move(address)), preamble_(std::move(preamble)) {
  listen();
  if (listener_.get() < 0) throw std::system_error(errno, std::generic_category(), "socket");
  thread_ = std::make_unique<Worker>("gilmon-armed", wakeup_, [this] {
    if (!is_closing_) turn();
    // A flood of callers then costs a few percent of a core.
    return kMillisecond;
  });
}

Door::~Door() {
  is_closing_ = true;
  {
    const std::lock_guard lock(mutex_);
    shutdown(listener_.get(), SHUT_RDWR);  // Ends the poll.
  }
  thread_.reset();
  const int64_t deadline_ns = monotonic_ns() + kTimeAtExit;
  for (Visit& visit : visits_) {
    if (visit.stage == Visit::Stage::kRecording) stop(visit);
    while (visit.backlog && send(visit) && monotonic_ns() < deadline_ns) wakeup_.wait(kMillisecond);
  }
}

void Door::set_preamble(const std::string& preamble) {
  const std::lock_guard lock(mutex_);
  preamble_ = preamble;
}

void Door::abandon_after_fork() {
  listener_.reset();
  for (Visit& visit : visits_) visit.socket.reset();
}

void Door::listen() {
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

void Door::turn() {
  std::vector<pollfd> watched;
  for (Visit& visit : visits_) {
    if (visit.stage == Visit::Stage::kNone) continue;
    if (hear(visit) && send(visit) && monotonic_ns() < visit.deadline_ns) {
      short wanted = POLLIN;
      if (visit.backlog) {
        const std::lock_guard lock(visit.backlog->mutex);
        if (!visit.backlog->bytes.empty()) wanted |= POLLOUT;
      }
      watched.push_back({visit.socket.get(), wanted, 0});
    } else {
      dismiss(visit);
    }
  }
  const int timeout_ms = watched.empty() ? kRestingPause / kMillisecond : kSendingPeriodMs;
  {
    const std::lock_guard lock(mutex_);
    if (is_closing_) return;
    // A daemon closes every descriptor, and counts on the numbers of those that it opens next.
    if (listener_.get() < 0) {
      if (lost_ns_ == 0) lost_ns_ = monotonic_ns();
      if (monotonic_ns() - lost_ns_ >= kRestingPause) listen();
    }
    watched.push_back({listener_.get(), POLLIN, 0});
  }
  poll(watched.data(), watched.size(), timeout_ms);
  if (watched.back().revents != 0) admit();
}

void Door::admit() {
  const std::lock_guard lock(mutex_);
  const int number = accept4(listener_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (number < 0) return;
  Visit* const free = std::find_if(visits_.begin(), visits_.end(), [](const Visit& visit) {
    return visit.stage == Visit::Stage::kNone;
  });
  if (free == visits_.end() || !is_same_user(number)) {
    close(number);
    return;
  }
  free->socket.reset(number);
  free->stage = Visit::Stage::kArriving;
  free->deadline_ns = monotonic_ns() + kTimeToSpeak;
}

// False if the visit is over.
bool Door::hear(Visit& visit) {
  char buffer[16];
  const ssize_t count = recv(visit.socket.get(), buffer, sizeof buffer, 0);
  if (count <= 0) return count < 0 && errno == EAGAIN;
  if (visit.stage == Visit::Stage::kLeaving) return false;
  visit.said.append(buffer, static_cast<size_t>(count));
  const bool is_arriving = visit.stage == Visit::Stage::kArriving;
  const std::string_view expected = is_arriving ? kRecord : kStop;
  if (visit.said != expected) return expected.substr(0, visit.said.size()) == visit.said;
  visit.said.clear();
  is_arriving ? start(visit) : stop(visit);
  return true;
}

// False if the visit is over.
bool Door::send(Visit& visit) {
  if (!visit.backlog) return true;
  const std::lock_guard lock(visit.backlog->mutex);
  std::string& bytes = visit.backlog->bytes;
  size_t sent = 0;
  while (sent < bytes.size()) {
    const ssize_t count =
        ::send(visit.socket.get(), &bytes[sent], bytes.size() - sent, MSG_NOSIGNAL);
    if (count < 0 && errno != EAGAIN) return false;
    if (count <= 0) break;
    sent += static_cast<size_t>(count);
  }
  bytes.erase(0, sent);
  if (sent != 0 || bytes.empty()) visit.deadline_ns = monotonic_ns() + kTimeToRead;
  return !bytes.empty() ||
         (visit.stage == Visit::Stage::kRecording && !visit.backlog->has_overflowed);
}

std::string Door::name_of(const Visit& visit) const {
  return address_ + "/" + std::to_string(&visit - visits_.data());
}

void Door::start(Visit& visit) {
  visit.backlog = std::make_shared<Backlog>();
  {
    const std::lock_guard lock(mutex_);
    visit.backlog->bytes = spool_opening(preamble_);
  }
  visit.stage = Visit::Stage::kRecording;
  recorder_->open_spool(name_of(visit), std::make_unique<Stream>(visit.backlog));
  recorder_->begin_visit();
}

void Door::stop(Visit& visit) {
  visit.stage = Visit::Stage::kLeaving;
  const auto is_recording = [](const Visit& other) {
    return other.stage == Visit::Stage::kRecording;
  };
  if (!is_closing_) recorder_->conclude_visit();
  if (std::none_of(visits_.begin(), visits_.end(), is_recording)) recorder_->end_visits();
  SafeMemory memory;
  const std::optional<GilState> gil = read_gil(memory);
  recorder_->close_spool(name_of(visit), stop_note(ticks(), gil ? gil->switch_interval_ns : 0));
}

void Door::dismiss(Visit& visit) {
  if (visit.stage == Visit::Stage::kRecording) stop(visit);
  visit.stage = Visit::Stage::kNone;
  visit.socket.reset();
  visit.said.clear();
  visit.backlog.reset();
}

}  // namespace gilmon
