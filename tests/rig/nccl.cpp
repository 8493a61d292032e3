// libnccl. The ranks share time but no data: each receives what it would if all the others had
// sent the same as itself, and nothing is summed. Every collective must include every rank.

// This keeps out the headers for small floats, which need others that no wheel here has.
#define __CUDA_FP16_H__
#define __CUDA_BF16_H__
#define __CUDA_FP8_H__

#include <cupti_driver_cbid.h>
#include <nccl.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>

#include "device.h"

struct ncclComm {
  int rank, ranks;
};

namespace {

template <class Result, class Value>
ncclResult_t answer(Result* result, Value value) {
  *result = value;
  return ncclSuccess;
}

size_t size_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt64:
    case ncclUint64:
    case ncclFloat64: return 8;
    case ncclInt32:
    case ncclUint32:
    case ncclFloat32: return 4;
    case ncclFloat16:
    case ncclBfloat16: return 2;
    default: return 1;
  }
}

void copy(void* to, size_t to_part, const void* from, size_t from_part, size_t part_size) {
  void* target = static_cast<char*>(to) + to_part * part_size;
  const void* source = static_cast<const char*>(from) + from_part * part_size;
  if (from && to && target != source) memmove(target, source, part_size);
}

ncclResult_t launch(const char* kernel, ncclComm_t comm, cudaStream_t stream) {
  RIG_DRIVER_CALL(cuLaunchKernelEx);
  rig::Work work = rig::collective(kernel, stream);
  if (comm->ranks == 1) work.kind = rig::Work::kKernel;
  rig::submit(work);
  return ncclSuccess;
}

}  // namespace

ncclResult_t ncclGetVersion(int* version) { return answer(version, NCCL_VERSION_CODE); }
const char* ncclGetErrorString(ncclResult_t) { return "the rig's NCCL cannot do this"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclCommCount(ncclComm_t comm, int* ranks) { return answer(ranks, comm->ranks); }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return answer(rank, comm->rank); }

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  return answer(error, ncclSuccess);
}

// The id is the name of the shared memory in which the ranks meet.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  snprintf(id->internal, sizeof id->internal, "/gilmon-rig-%d-%ld", getpid(), rig::now());
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank) {
  RIG_COUNT();
  if (ranks > 1 && !rig::join_ranks(id.internal, rank, ranks)) return ncclInvalidUsage;
  return answer(comm, new ncclComm{rank, ranks});
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId id, int rank,
                                    ncclConfig_t*) {
  return ncclCommInitRank(comm, ranks, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int, ncclComm_t* part, ncclConfig_t*) {
  return color == NCCL_SPLIT_NOCOLOR ? ncclInvalidUsage : answer(part, new ncclComm(*comm));
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  RIG_COUNT();
  copy(to, 0, from, 0, count * size_of(type));
  return launch("ncclDevKernel_AllReduce", comm, stream);
}

ncclResult_t ncclReduce(const void* from, void* to, size_t count, ncclDataType_t type, ncclRedOp_t,
                        int, ncclComm_t comm, cudaStream_t stream) {
  RIG_COUNT();
  copy(to, 0, from, 0, count * size_of(type));
  return launch("ncclDevKernel_Reduce", comm, stream);
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int,
                           ncclComm_t comm, cudaStream_t stream) {
  RIG_COUNT();
  copy(to, 0, from, 0, count * size_of(type));
  return launch("ncclDevKernel_Broadcast", comm, stream);
}

ncclResult_t ncclBcast(void*, size_t, ncclDataType_t, int, ncclComm_t comm, cudaStream_t stream) {
  RIG_COUNT();
  return launch("ncclDevKernel_Broadcast", comm, stream);
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  RIG_COUNT();
  for (int rank = 0; rank < comm->ranks; ++rank) copy(to, rank, from, 0, count * size_of(type));
  return launch("ncclDevKernel_AllGather", comm, stream);
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t, ncclComm_t comm, cudaStream_t stream) {
  RIG_COUNT();
  copy(to, 0, from, comm->rank, count * size_of(type));
  return launch("ncclDevKernel_ReduceScatter", comm, stream);
}

// These fail, because doing nothing would look like a transfer that takes no time.

ncclResult_t ncclSend(const void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) {
  return ncclInvalidUsage;
}

ncclResult_t ncclRecv(void*, size_t, ncclDataType_t, int, ncclComm_t, cudaStream_t) {
  return ncclInvalidUsage;
}

ncclResult_t ncclAlltoAll(const void*, void*, size_t, ncclDataType_t, ncclComm_t, cudaStream_t) {
  return ncclInvalidUsage;
}
