// The stand-in device: one in-order queue that is only a clock. No thread runs it. Whoever asks
// works out what has ended by now, so a kernel costs time but no core.
#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <vector>

// Counts a call for `rig_calls`. The name must be a literal.
extern "C" void rig_count(const char* name);

namespace rig {

// Nanoseconds on CLOCK_MONOTONIC, which the ranks of one machine share.
using Time = int64_t;
// The place of a piece of work in the queue, counted from 1.
using Ticket = uint64_t;
using Stream = const void*;

constexpr int kQueueLength = 1024;

Time now();

struct Work {
  enum Kind { kKernel, kCollective, kCopy, kFill, kEvent };
  enum Direction { kToDevice, kToHost, kWithinDevice };

  Kind kind = kKernel;
  const char* name = "";
  Time duration = 0;
  Stream stream = nullptr;
  Direction direction = kWithinDevice;
  bool pinned = false;
  uint64_t bytes = 0;
  // An event learns here when the device reached it.
  std::shared_ptr<Time> reached;

  // The queue fills in the rest.
  bool takes_slot = false;
  int device = 0;
  uint32_t correlation = 0;
  Time start = 0, end = 0;
};

Work kernel(const char* name, Stream stream);
Work collective(const char* name, Stream stream);

// Both spin while the queue is full. Work for a stream under capture goes into the graph.
Ticket submit(Work work);
void replay(const std::vector<Work>& graph, Stream stream);

Ticket last_ticket();
Ticket last_ticket(Stream stream);
void order_after(Stream stream, Ticket ticket);
bool has_ended(Ticket ticket);
void spin_until_ended(Ticket ticket);

// There is one capture at a time. Other streams join it by waiting for one of its events.
struct Graph {
  uint64_t id = 0;
  bool broken = false;
  std::vector<Work> work;
};
void join_capture(Stream stream);
Graph* capture_of(Stream stream);
Graph* end_capture();
// Says whether there was a capture to break.
bool break_capture();

// From now on every collective also waits for the other ranks that name this file.
bool join_ranks(const char* shared_memory_name, int rank, int ranks);

// The first call reads CUDA_VISIBLE_DEVICES, and a child that is forked after it gets -1.
int device_count();
int& current_device();
int attribute(int which);

// A call of the runtime or the driver that CUPTI would report. It lasts as long as this object.
struct Call {
  enum Domain { kDriver = 1, kRuntime = 2 };

  Call(Domain domain, uint32_t id, const char* name);
  ~Call();

  Domain domain;
  uint32_t id;
  const char* name;
  uint32_t correlation;
  Time start = now();
};

struct Observer {
  void (*returned)(const Call&);
  void (*ended)(const Work&);
};
extern std::atomic<const Observer*> observer;

}  // namespace rig

#define RIG_COUNT() rig_count(__func__)
#define RIG_RUNTIME_CALL(name) \
  const rig::Call call(rig::Call::kRuntime, CUPTI_RUNTIME_TRACE_CBID_##name, #name)
#define RIG_DRIVER_CALL(name) \
  const rig::Call call(rig::Call::kDriver, CUPTI_DRIVER_TRACE_CBID_##name, #name)
