// libcudart. Device memory is host memory, and a copy is made at once. Only its time is queued.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cupti_runtime_cbid.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "device.h"

struct CUevent_st {
  rig::Ticket ticket = 0;
  std::shared_ptr<rig::Time> reached;
  bool captured = false;
};

namespace {

using rig::Work;
using Lock = std::lock_guard<std::mutex>;

constexpr size_t kMemory = size_t{16} << 30;
constexpr rig::Time kCopyLatency = 2000;
constexpr size_t kBytesPerNanosecond = 20;

struct Block {
  size_t size;
  cudaMemoryType type;
};

struct Configuration {
  dim3 grid, block;
  size_t shared;
  cudaStream_t stream;
};

// The tables are never destroyed, because torch frees memory while the process exits.
std::mutex mutex;
auto& blocks = *new std::map<const char*, Block>;
auto& kernel_names = *new std::unordered_map<const void*, const char*>;
thread_local Configuration configuration;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }

template <class Result, class Value>
cudaError_t answer(Result* result, Value value) {
  if (result) *result = value;
  return cudaSuccess;
}

cudaError_t remember(void* memory, size_t size, cudaMemoryType type) {
  const Lock lock(mutex);
  blocks[static_cast<char*>(memory)] = {size, type};
  return cudaSuccess;
}

size_t forget(void* memory) {
  const Lock lock(mutex);
  const auto block = blocks.extract(static_cast<char*>(memory));
  return block ? block.mapped().size : 0;
}

cudaMemoryType type_of(const void* memory) {
  const Lock lock(mutex);
  const auto* address = static_cast<const char*>(memory);
  auto block = blocks.upper_bound(address);
  if (block == blocks.begin()) return cudaMemoryTypeUnregistered;
  --block;
  return address < block->first + block->second.size ? block->second.type
                                                     : cudaMemoryTypeUnregistered;
}

cudaError_t allocate(void** memory, size_t size, cudaMemoryType type) {
  if (size == 0) return answer(memory, nullptr);
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  return *memory == MAP_FAILED ? fail(cudaErrorMemoryAllocation) : remember(*memory, size, type);
}

cudaError_t wait_for_device() {
  if (rig::break_capture()) return fail(cudaErrorStreamCaptureUnsupported);
  rig::spin_until_ended(rig::last_ticket());
  return cudaSuccess;
}

cudaError_t wait_for_stream(cudaStream_t stream) {
  if (rig::capture_of(stream) && rig::break_capture()) {
    return fail(cudaErrorStreamCaptureUnsupported);
  }
  rig::spin_until_ended(rig::last_ticket(stream));
  return cudaSuccess;
}

cudaError_t release(void* memory) {
  if (!memory) return cudaSuccess;
  if (const cudaError_t error = wait_for_device()) return error;
  munmap(memory, forget(memory));
  return cudaSuccess;
}

Work transfer(Work::Kind kind, size_t size, cudaStream_t stream) {
  Work work;
  work.kind = kind, work.bytes = size, work.stream = stream;
  work.duration = kCopyLatency + size / kBytesPerNanosecond;
  return work;
}

cudaError_t copy(void* to, const void* from, size_t size, cudaStream_t stream) {
  const cudaMemoryType source = type_of(from), target = type_of(to);
  Work work = transfer(Work::kCopy, size, stream);
  if (source != cudaMemoryTypeDevice) work.direction = Work::kToDevice;
  if (target != cudaMemoryTypeDevice) work.direction = Work::kToHost;
  work.pinned = source == cudaMemoryTypeHost || target == cudaMemoryTypeHost;
  memmove(to, from, size);
  rig::submit(work);
  return target == cudaMemoryTypeUnregistered ? wait_for_stream(stream) : cudaSuccess;
}

const char* name_of(const void* function) {
  const Lock lock(mutex);
  const auto found = kernel_names.find(function);
  return found == kernel_names.end() ? "unknown_kernel" : found->second;
}

cudaError_t launch(const void* function, void** arguments, cudaStream_t stream) {
  Work work = rig::kernel(name_of(function), stream);
  // This is `torch.cuda._sleep`, whose argument is a number of cycles.
  if (strstr(work.name, "spin_kernel")) work.duration = *static_cast<int64_t*>(arguments[0]);
  rig::submit(work);
  return cudaSuccess;
}

cudaError_t record(cudaEvent_t event, cudaStream_t stream) {
  Work work;
  work.kind = Work::kEvent, work.stream = stream, work.reached = std::make_shared<rig::Time>();
  const CUevent_st recorded{rig::submit(work), work.reached, rig::capture_of(stream) != nullptr};
  const Lock lock(mutex);
  return answer(event, recorded);
}

// Another thread may be recording the event again.
CUevent_st read(cudaEvent_t event) {
  const Lock lock(mutex);
  return *event;
}

cudaStreamCaptureStatus status_of(const rig::Graph* capture) {
  if (!capture) return cudaStreamCaptureStatusNone;
  return capture->broken ? cudaStreamCaptureStatusInvalidated : cudaStreamCaptureStatusActive;
}

cudaError_t new_stream(cudaStream_t* stream) {
  // CUPTI reports the handle as the stream's number, and the default stream's is 7.
  static std::atomic<uintptr_t> last = 7;
  return answer(stream, reinterpret_cast<cudaStream_t>(++last));
}

template <class Handle>
rig::Graph* graph_of(Handle handle) {
  return reinterpret_cast<rig::Graph*>(handle);
}

}  // namespace

extern "C" {

// Devices and errors.

cudaError_t cudaGetDeviceCount(int* count) {
  RIG_COUNT();
  const int found = rig::device_count();
  if (found <= 0) return fail(found ? cudaErrorInitializationError : cudaErrorNoDevice);
  return answer(count, found);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  strcpy(device->name, "Stand-in GPU");
  device->totalGlobalMem = kMemory;
  device->maxThreadsDim[0] = device->maxThreadsDim[1] = 1024, device->maxThreadsDim[2] = 64;
  device->maxGridSize[0] = INT32_MAX, device->maxGridSize[1] = device->maxGridSize[2] = 65535;
  device->maxBlocksPerMultiProcessor = 32;
  device->major = rig::attribute(cudaDevAttrComputeCapabilityMajor);
  device->multiProcessorCount = rig::attribute(cudaDevAttrMultiProcessorCount);
  device->warpSize = rig::attribute(cudaDevAttrWarpSize);
  device->maxThreadsPerBlock = rig::attribute(cudaDevAttrMaxThreadsPerBlock);
  device->maxThreadsPerMultiProcessor = rig::attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  device->regsPerBlock = rig::attribute(cudaDevAttrMaxRegistersPerBlock);
  device->regsPerMultiprocessor = device->regsPerBlock;
  device->sharedMemPerBlock = rig::attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  device->sharedMemPerBlockOptin = rig::attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  device->sharedMemPerMultiprocessor = rig::attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  device->l2CacheSize = rig::attribute(cudaDevAttrL2CacheSize);
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  return answer(value, rig::attribute(which));
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  *function = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  return answer(result,
                *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound);
}

cudaError_t cudaGetDevice(int* index) { return answer(index, rig::current_device()); }
cudaError_t cudaSetDevice(int index) { return answer(&rig::current_device(), index); }
cudaError_t cudaDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted during a capture";
    case cudaErrorStreamCaptureInvalidated: return "an earlier error broke the capture";
    default: return "rig runtime error";
  }
}

// Memory.

cudaError_t cudaMalloc(void** memory, size_t size) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaMalloc_v3020);
  return allocate(memory, size, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** memory, size_t size, unsigned) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaHostAlloc_v3020);
  return allocate(memory, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* memory) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaFree_v3020);
  return release(memory);
}

cudaError_t cudaFreeHost(void* memory) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaFreeHost_v3020);
  return release(memory);
}

cudaError_t cudaHostRegister(void* memory, size_t size, unsigned) {
  return remember(memory, size, cudaMemoryTypeHost);
}

cudaError_t cudaHostUnregister(void* memory) {
  return forget(memory) ? cudaSuccess : fail(cudaErrorHostMemoryNotRegistered);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemory;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* memory) {
  *attributes = {};
  attributes->type = type_of(memory);
  attributes->device = rig::current_device();
  attributes->devicePointer = attributes->hostPointer = const_cast<void*>(memory);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaMemcpyAsync_v3020);
  return copy(to, from, size, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaMemcpy_v3020);
  const cudaError_t error = copy(to, from, size, nullptr);
  return error ? error : wait_for_stream(nullptr);
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t size, cudaStream_t stream) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaMemsetAsync_v3020);
  memset(memory, value, size);
  rig::submit(transfer(Work::kFill, size, stream));
  return cudaSuccess;
}

// Launches. The functions with two underscores are the ones that nvcc's generated code calls.

void** __cudaRegisterFatBinary(void*) {
  static void* handle;
  return &handle;
}

void __cudaRegisterFunction(void**, const void* function, char*, const char* name) {
  const Lock lock(mutex);
  kernel_names[function] = name;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
  configuration = {grid, block, shared, stream};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared,
                                       cudaStream_t* stream) {
  *grid = configuration.grid, *block = configuration.block, *shared = configuration.shared;
  return answer(stream, configuration.stream);
}

cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  return answer(kernel, function);
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3, dim3, void** arguments, size_t,
                               cudaStream_t stream) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaLaunchKernel_v7000);
  return launch(kernel, arguments, stream);
}

cudaError_t cudaLaunchKernel(const void* function, dim3, dim3, void** arguments, size_t,
                             cudaStream_t stream) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaLaunchKernel_v7000);
  return launch(function, arguments, stream);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* function,
                                void** arguments) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaLaunchKernelExC_v11060);
  return launch(function, arguments, config->stream);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  attributes->maxThreadsPerBlock = 1024;
  attributes->numRegs = 32;
  attributes->ptxVersion = attributes->binaryVersion = 80;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* count, const void*, int, size_t) {
  return answer(count, 2);
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* count, const void*, int,
                                                                   size_t, unsigned) {
  return answer(count, 2);
}

// Streams and events.

cudaError_t cudaStreamCreate(cudaStream_t* stream) { return new_stream(stream); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) { return new_stream(stream); }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return new_stream(stream);
}

cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return answer(priority, 0); }

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  answer(least, 0);
  return answer(greatest, -5);
}

cudaError_t cudaDeviceSynchronize() {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaDeviceSynchronize_v3020);
  return wait_for_device();
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaStreamSynchronize_v3020);
  return wait_for_stream(stream);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaStreamQuery_v3020);
  return rig::has_ended(rig::last_ticket(stream)) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaStreamWaitEvent_v3020);
  const CUevent_st awaited = read(event);
  if (awaited.captured) rig::join_capture(stream);
  rig::order_after(stream, awaited.ticket);
  return cudaSuccess;
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return answer(event, new CUevent_st); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  RIG_COUNT();
  return answer(event, new CUevent_st);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaEventRecord_v3020);
  return record(event, stream);
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaEventRecordWithFlags_v11010);
  return record(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaEventQuery_v3020);
  return rig::has_ended(read(event).ticket) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaEventSynchronize_v3020);
  rig::spin_until_ended(read(event).ticket);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t from, cudaEvent_t to) {
  RIG_COUNT();
  const CUevent_st first = read(from), second = read(to);
  if (!first.reached || !second.reached) return fail(cudaErrorInvalidResourceHandle);
  if (!rig::has_ended(first.ticket) || !rig::has_ended(second.ticket)) return cudaErrorNotReady;
  return answer(milliseconds, (*second.reached - *first.reached) / 1e6);
}

// Graphs.

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode) {
  RIG_COUNT();
  rig::join_capture(stream);
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph) {
  RIG_COUNT();
  std::unique_ptr<rig::Graph> captured(rig::end_capture());
  *graph = nullptr;
  if (!captured || captured->broken) return fail(cudaErrorStreamCaptureInvalidated);
  return answer(graph, reinterpret_cast<cudaGraph_t>(captured.release()));
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return answer(status, status_of(rig::capture_of(stream)));
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  rig::Graph* capture = rig::capture_of(stream);
  answer(id, capture ? capture->id : 0);
  answer(graph, reinterpret_cast<cudaGraph_t>(capture));
  answer(dependencies, 0);
  return answer(status, status_of(capture));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) {
  return nodes ? fail(cudaErrorNotSupported) : answer(count, graph_of(graph)->work.size());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long) {
  RIG_COUNT();
  return answer(ready, reinterpret_cast<cudaGraphExec_t>(new rig::Graph(*graph_of(graph))));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
  RIG_COUNT();
  RIG_RUNTIME_CALL(cudaGraphLaunch_v10000);
  rig::replay(graph_of(ready)->work, stream);
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph_of(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
  delete graph_of(ready);
  return cudaSuccess;
}

}  // extern "C"
