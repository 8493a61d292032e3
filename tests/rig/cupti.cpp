// libcupti, as far as Kineto uses it: records of calls, kernels and copies, and the callback from
// which Kineto detaches CUPTI.
#include <cupti.h>
#include <pthread.h>
#include <unistd.h>

#include <chrono>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <utility>

#include "device.h"

namespace {

using rig::Time;
using rig::Work;
// Kineto's callbacks may call CUPTI again.
using Lock = std::lock_guard<std::recursive_mutex>;
using CallId = std::pair<int, uint32_t>;

// Every record takes the room of the largest, which makes the next one easy to find.
constexpr size_t kRecordSize = sizeof(CUpti_ActivityKernel10);

uint64_t wall_clock() { return std::chrono::system_clock::now().time_since_epoch().count(); }

struct Reading {
  Time ours;
  uint64_t theirs;
};

struct State {
  std::set<CUpti_ActivityKind> kinds;
  std::map<CallId, bool> exceptions;
  CUpti_BuffersCallbackRequestFunc request = nullptr;
  CUpti_BuffersCallbackCompleteFunc complete = nullptr;
  uint8_t* buffer = nullptr;
  size_t size = 0, used = 0;
  CUpti_CallbackFunc subscriber = nullptr;
  void* subscriber_data = nullptr;
  std::set<int> domains;
};

std::recursive_mutex mutex;
State& state = *new State;
auto& call_names = *new std::map<CallId, const char*>;
CUpti_TimestampCallbackFunc their_clock = wall_clock;
thread_local std::map<CUpti_ExternalCorrelationKind, std::vector<uint64_t>> external_ids;

// It tries again if the thread lost its core between the two clocks.
Reading read_clocks() {
  while (true) {
    const Reading reading{rig::now(), their_clock()};
    if (rig::now() - reading.ours < 5000) return reading;
  }
}

Reading first_reading = read_clocks();

// Kineto's clock may count cycles, so a time is placed between two readings of both clocks.
uint64_t timestamp(Time time) {
  const Reading last = read_clocks();
  const double rate = double(last.theirs - first_reading.theirs) / (last.ours - first_reading.ours);
  return last.theirs - int64_t(rate * (last.ours - time));
}

void hand_over() {
  if (!state.buffer) return;
  state.complete(nullptr, 0, std::exchange(state.buffer, nullptr), state.size, state.used);
}

template <class Record>
void write(const Record& record) {
  static_assert(sizeof record <= kRecordSize);
  if (state.used + kRecordSize > state.size) hand_over();
  if (!state.buffer && state.request) {
    size_t most_records;
    state.used = 0;
    state.request(&state.buffer, &state.size, &most_records);
  }
  if (!state.buffer) return;
  memcpy(state.buffer + state.used, &record, sizeof record);
  state.used += kRecordSize;
}

template <class Record>
void write_work(Record record, CUpti_ActivityKind kind, const Work& work) {
  if (!state.kinds.count(kind)) return;
  record.kind = kind;
  record.start = timestamp(work.start), record.end = timestamp(work.end);
  record.deviceId = work.device, record.contextId = 1;
  record.streamId = work.stream ? reinterpret_cast<uintptr_t>(work.stream) : 7;
  record.correlationId = work.correlation;
  write(record);
}

void ended(const Work& work) {
  const Lock lock(mutex);
  if (work.kind == Work::kCopy) {
    const auto host =
        work.pinned ? CUPTI_ACTIVITY_MEMORY_KIND_PINNED : CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE;
    const bool up = work.direction == Work::kToDevice, down = work.direction == Work::kToHost;
    CUpti_ActivityMemcpy6 copy{};
    copy.bytes = work.bytes;
    copy.srcKind = up ? host : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    copy.dstKind = down ? host : CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    copy.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
    if (up) copy.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD;
    if (down) copy.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
    write_work(copy, CUPTI_ACTIVITY_KIND_MEMCPY, work);
  } else if (work.kind == Work::kFill) {
    CUpti_ActivityMemset4 fill{};
    fill.bytes = work.bytes, fill.memoryKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    write_work(fill, CUPTI_ACTIVITY_KIND_MEMSET, work);
  } else if (work.kind != Work::kEvent) {
    CUpti_ActivityKernel10 kernel{};
    kernel.name = work.name, kernel.registersPerThread = 32;
    kernel.gridX = kernel.gridY = kernel.gridZ = kernel.blockY = kernel.blockZ = 1;
    kernel.blockX = 128;
    write_work(kernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL, work);
  }
}

void write_call(const rig::Call& call) {
  const auto kind =
      call.domain == rig::Call::kRuntime ? CUPTI_ACTIVITY_KIND_RUNTIME : CUPTI_ACTIVITY_KIND_DRIVER;
  const auto exception = state.exceptions.find({call.domain, call.id});
  if (exception == state.exceptions.end() ? !state.kinds.count(kind) : !exception->second) return;
  call_names[{call.domain, call.id}] = call.name;
  for (const auto& [external_kind, ids] : external_ids) {
    if (ids.empty() || !state.kinds.count(CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION)) continue;
    write(CUpti_ActivityExternalCorrelation{CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION, external_kind,
                                            ids.back(), call.correlation, 0});
  }
  static const pid_t process = getpid();
  CUpti_ActivityAPI record{};
  record.kind = kind, record.cbid = call.id, record.correlationId = call.correlation;
  record.start = timestamp(call.start), record.end = timestamp(rig::now());
  // By default CUPTI names a thread by the low half of its pthread id.
  record.processId = process, record.threadId = pthread_self();
  write(record);
}

void returned(const rig::Call& call) {
  std::unique_lock lock(mutex);
  write_call(call);
  if (!state.subscriber || !state.domains.count(call.domain)) return;
  const auto subscriber = state.subscriber;
  void* subscriber_data = state.subscriber_data;
  // The subscriber may flush, which takes the device's mutex, and that one must be taken first.
  lock.unlock();
  CUpti_CallbackData data{};
  data.callbackSite = CUPTI_API_EXIT, data.functionName = call.name;
  subscriber(subscriber_data, CUpti_CallbackDomain(call.domain), call.id, &data);
}

const rig::Observer observer{returned, ended};

template <class Change>
CUptiResult change(const char* function, Change apply) {
  rig_count(function);
  const Lock lock(mutex);
  rig::observer = &observer;
  apply();
  return CUPTI_SUCCESS;
}

// The device reports work only when somebody looks at it.
void catch_up() { rig::has_ended(0); }

}  // namespace

CUptiResult cuptiGetVersion(uint32_t* version) {
  RIG_COUNT();
  *version = CUPTI_API_VERSION;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult, const char** text) {
  RIG_COUNT();
  *text = "rig CUPTI error";
  return CUPTI_SUCCESS;
}

CUptiResult cuptiGetCallbackName(CUpti_CallbackDomain domain, uint32_t id, const char** name) {
  RIG_COUNT();
  const Lock lock(mutex);
  const auto found = call_names.find({domain, id});
  *name = found == call_names.end() ? "unknown" : found->second;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle* handle, CUpti_CallbackFunc function,
                           void* data) {
  *handle = reinterpret_cast<CUpti_SubscriberHandle>(&state);
  return change(__func__, [&] { state.subscriber = function, state.subscriber_data = data; });
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle) {
  return change(__func__, [] { state.subscriber = nullptr, state.domains.clear(); });
}

CUptiResult cuptiEnableDomain(uint32_t on, CUpti_SubscriberHandle, CUpti_CallbackDomain domain) {
  return change(__func__, [&] {
    state.domains.erase(domain);
    if (on) state.domains.insert(domain);
  });
}

CUptiResult cuptiFinalize() {
  return change(__func__, [] { hand_over(), state = {}, rig::observer = nullptr; });
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc request,
                                           CUpti_BuffersCallbackCompleteFunc complete) {
  return change(__func__, [&] { state.request = request, state.complete = complete; });
}

CUptiResult cuptiActivityRegisterTimestampCallback(CUpti_TimestampCallbackFunc clock) {
  return change(__func__, [&] { their_clock = clock, first_reading = read_clocks(); });
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
  catch_up();
  return change(__func__, [&] { state.kinds.insert(kind); });
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
  catch_up();
  return change(__func__, [&] {
    state.kinds.erase(kind);
    if (state.kinds.empty()) state.exceptions.clear();
  });
}

CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t on) {
  return change(__func__, [&] { state.exceptions[{rig::Call::kRuntime, id}] = on; });
}

CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId id, uint8_t on) {
  return change(__func__, [&] { state.exceptions[{rig::Call::kDriver, id}] = on; });
}

CUptiResult cuptiActivityFlushAll(uint32_t) {
  RIG_COUNT();
  catch_up();
  const Lock lock(mutex);
  hand_over();
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNextRecord(uint8_t* buffer, size_t used, CUpti_Activity** record) {
  RIG_COUNT();
  uint8_t* next = *record ? reinterpret_cast<uint8_t*>(*record) + kRecordSize : buffer;
  if (next >= buffer + used) return CUPTI_ERROR_MAX_LIMIT_REACHED;
  *record = reinterpret_cast<CUpti_Activity*>(next);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext, uint32_t, size_t* dropped) {
  RIG_COUNT();
  *dropped = 0;
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPushExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                   uint64_t id) {
  RIG_COUNT();
  external_ids[kind].push_back(id);
  return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityPopExternalCorrelationId(CUpti_ExternalCorrelationKind kind,
                                                  uint64_t* id) {
  RIG_COUNT();
  auto& ids = external_ids[kind];
  if (ids.empty()) return CUPTI_ERROR_QUEUE_EMPTY;
  if (id) *id = ids.back();
  ids.pop_back();
  return CUPTI_SUCCESS;
}
