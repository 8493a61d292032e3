#include "device.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>

namespace rig {
namespace {

Time from_environment(const char* name, double microseconds) {
  const char* text = getenv(name);
  return 1000 * (text ? atof(text) : microseconds);
}

std::atomic<Time> kernel_time = from_environment("GILMON_RIG_KERNEL_US", 10);
std::atomic<Time> collective_time = from_environment("GILMON_RIG_COLLECTIVE_US", 50);
thread_local uint32_t current_correlation = 0;

// When a rank's device reaches a collective depends on when the one before it ends, which may not
// be known at the launch. So a rank publishes the rule and not the time. The others can then work
// it out even while that rank's host is stalled.
struct Arrival {
  Time earliest = 0;
  Time work_since_last = 0;
  Time duration = 0;

  Time given(Time last_end) const { return std::max(earliest, last_end + work_since_last); }
};

// A rank can be a full queue ahead of another's host, which can be a full queue ahead of what it
// has read.
constexpr int kArrivals = 4 * kQueueLength;

struct Rank {
  std::atomic<uint64_t> published;
  Arrival arrivals[kArrivals];
};

class Ranks {
 public:
  bool join(const char* name, int rank, int count) {
    if (ranks_) return rank == rank_ && count == count_;
    const size_t size = count * sizeof(Rank);
    const int file = shm_open(name, O_CREAT | O_RDWR, 0600);
    if (file < 0) return false;
    void* memory = ftruncate(file, size)
                       ? MAP_FAILED
                       : mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    close(file);
    if (memory == MAP_FAILED) return false;
    ranks_ = static_cast<Rank*>(memory), rank_ = rank, count_ = count;
    // Each rank publishes one empty arrival, so that the last to come can remove the name.
    ranks_[rank].published = ended_ = 1;
    if (std::all_of(ranks_, ranks_ + count, [](Rank& r) { return r.published > 0; })) {
      shm_unlink(name);
    }
    return true;
  }

  void submitted(const Work& work) {
    next_.earliest = std::max(next_.earliest, work.start);
    if (work.kind == Work::kCollective) {
      Rank& mine = ranks_[rank_];
      next_.duration = work.duration;
      mine.arrivals[mine.published % kArrivals] = next_;
      ++mine.published;
      next_ = {};
    } else {
      next_.earliest += work.duration;
      next_.work_since_last += work.duration;
    }
  }

  // There is no answer until every rank has launched it.
  std::optional<Time> end_of_oldest() const {
    Time end = 0;
    for (const Rank* rank = ranks_; rank != ranks_ + count_; ++rank) {
      if (rank->published <= ended_) return {};
      const Arrival& arrival = rank->arrivals[ended_ % kArrivals];
      end = std::max(end, arrival.given(last_end_) + arrival.duration);
    }
    return end;
  }

  void oldest_ended(Time end) { last_end_ = end, ++ended_; }

 private:
  Rank* ranks_ = nullptr;
  int rank_ = 0, count_ = 0;
  Arrival next_;
  uint64_t ended_ = 0;
  Time last_end_ = 0;
};

struct Device {
  std::mutex mutex;
  std::deque<Work> queue;
  int slots_taken = 0;
  Ticket ended = 0;
  Time free_at = 0;
  std::map<Stream, Ticket> last_of_stream;
  Ranks ranks;
  Graph* capture = nullptr;
  std::set<Stream> captured_streams;

  Ticket last() const { return ended + queue.size(); }

  void catch_up() {
    for (const Time time = now(); !queue.empty(); queue.pop_front(), ++ended) {
      Work& work = queue.front();
      const bool shared = work.kind == Work::kCollective;
      work.start = std::max(work.start, free_at);
      const auto end = shared ? ranks.end_of_oldest() : work.start + work.duration;
      if (!end || *end > time) return;
      free_at = work.end = *end;
      slots_taken -= work.takes_slot;
      if (shared) ranks.oldest_ended(*end);
      if (work.reached) *work.reached = *end;
      if (const Observer* watching = observer) watching->ended(work);
    }
  }
};

// It is never destroyed, because torch's threads call the runtime while the process exits.
Device& device = *new Device;
using Lock = std::unique_lock<std::mutex>;

template <class Condition>
Lock spin_until(Condition holds) {
  while (true) {
    Lock lock(device.mutex);
    device.catch_up();
    if (holds()) return lock;
    lock.unlock();
    // Most of the spin is outside the mutex, so that other threads can launch meanwhile.
    for (const Time until = now() + 5000; now() < until;) continue;
  }
}

Ticket enqueue(Work work) {
  const Lock lock =
      spin_until([&] { return !work.takes_slot || device.slots_taken < kQueueLength; });
  if (device.captured_streams.count(work.stream)) {
    device.capture->work.push_back(std::move(work));
    return 0;
  }
  work.start = now();
  work.device = current_device();
  work.correlation = current_correlation;
  device.slots_taken += work.takes_slot;
  device.ranks.submitted(work);
  device.queue.push_back(work);
  return device.last_of_stream[work.stream] = device.last();
}

// This table has no lock, so that it is safe in a forked child.
constexpr size_t kCounters = 4093;
struct {
  std::atomic<const char*> name;
  std::atomic<uint64_t> calls;
} counters[kCounters];

}  // namespace

std::atomic<const Observer*> observer;

Time now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

Work kernel(const char* name, Stream stream) {
  Work work;
  work.name = name, work.stream = stream, work.duration = kernel_time;
  return work;
}

Work collective(const char* name, Stream stream) {
  Work work = kernel(name, stream);
  work.kind = Work::kCollective, work.duration = collective_time;
  return work;
}

Ticket submit(Work work) {
  work.takes_slot = work.kind != Work::kEvent;
  return enqueue(std::move(work));
}

void replay(const std::vector<Work>& graph, Stream stream) {
  for (const Work& captured : graph) {
    Work work = captured;
    work.stream = stream;
    // A graph is one launch. Its collectives count too, since that bounds the ring of arrivals.
    work.takes_slot = &captured == &graph.back() || work.kind == Work::kCollective;
    enqueue(std::move(work));
  }
}

Ticket last_ticket() {
  const Lock lock(device.mutex);
  return device.last();
}

Ticket last_ticket(Stream stream) {
  const Lock lock(device.mutex);
  return device.last_of_stream[stream];
}

void order_after(Stream stream, Ticket ticket) {
  const Lock lock(device.mutex);
  device.last_of_stream[stream] = std::max(device.last_of_stream[stream], ticket);
}

bool has_ended(Ticket ticket) {
  const Lock lock(device.mutex);
  device.catch_up();
  return device.ended >= ticket;
}

void spin_until_ended(Ticket ticket) {
  spin_until([&] { return device.ended >= ticket; });
}

void join_capture(Stream stream) {
  static uint64_t captures = 0;
  const Lock lock(device.mutex);
  if (!device.capture) device.capture = new Graph{++captures, false, {}};
  device.captured_streams.insert(stream);
}

Graph* capture_of(Stream stream) {
  const Lock lock(device.mutex);
  return device.captured_streams.count(stream) ? device.capture : nullptr;
}

Graph* end_capture() {
  const Lock lock(device.mutex);
  device.captured_streams.clear();
  return std::exchange(device.capture, nullptr);
}

bool break_capture() {
  const Lock lock(device.mutex);
  if (device.capture) device.capture->broken = true;
  return device.capture;
}

bool join_ranks(const char* shared_memory_name, int rank, int ranks) {
  const Lock lock(device.mutex);
  return device.ranks.join(shared_memory_name, rank, ranks);
}

int device_count() {
  static const pid_t starter = getpid();
  static const int count = [] {
    const char* visible = getenv("CUDA_VISIBLE_DEVICES");
    if (!visible) return 2;
    return *visible ? 1 + int(std::count(visible, visible + strlen(visible), ',')) : 0;
  }();
  return getpid() == starter ? count : -1;
}

int& current_device() {
  thread_local int index = 0;
  return index;
}

Call::Call(Domain domain, uint32_t id, const char* name) : domain(domain), id(id), name(name) {
  static std::atomic<uint32_t> calls;
  current_correlation = correlation = ++calls;
}

Call::~Call() {
  if (const Observer* watching = observer) watching->returned(*this);
}

extern "C" {

void rig_set_kernel_ns(Time duration) { kernel_time = duration; }
void rig_set_collective_ns(Time duration) { collective_time = duration; }

void rig_count(const char* name) {
  for (auto place = reinterpret_cast<uintptr_t>(name);; ++place) {
    auto& counter = counters[place % kCounters];
    const char* found = nullptr;
    if (counter.name.compare_exchange_strong(found, name) || found == name) {
      ++counter.calls;
      return;
    }
  }
}

// Each line has the name of a function and the number of calls to it so far.
const char* rig_calls() {
  thread_local std::string text;
  text.clear();
  for (const auto& counter : counters) {
    const char* name = counter.name;
    if (name) text += name + (" " + std::to_string(counter.calls) + "\n");
  }
  return text.c_str();
}

}  // extern "C"
}  // namespace rig
