// cuBLAS, cuBLASLt and cuDNN. A product or a convolution is one kernel. Like the real libraries,
// these launch without going through libcudart. A function declares only the leading arguments
// that it needs, which the calling convention allows.
#include <cudnn_version.h>
#include <cupti_runtime_cbid.h>

#include <cstddef>

#include "device.h"

namespace {

struct Handle {
  rig::Stream stream = nullptr;
};

// This is the layout that cuDNN's three kinds of ranked algorithm share.
struct Algorithm {
  int number, status;
  float time;
  size_t memory;
  int determinism, math, reserved[3];
};

using Unused = const void*;

template <class Value>
int answer(Value* result, Value value) {
  *result = value;
  return 0;
}

int launch(const char* function, rig::Stream stream) {
  rig_count(function);
  RIG_RUNTIME_CALL(cudaLaunchKernel_v7000);
  rig::submit(rig::kernel(function, stream));
  return 0;
}

}  // namespace

#define LAUNCHES(function) \
  int function(Handle* handle) { return launch(#function, handle->stream); }

#define CONVOLUTION(name)                                                                         \
  LAUNCHES(cudnn##name)                                                                           \
  int cudnnGet##name##Algorithm_v7(Handle*, Unused, Unused, Unused, Unused, int, int* count,      \
                                   Algorithm* best) {                                             \
    *best = {1, 0, 0, 0, 1, 0, {}};                                                               \
    return answer(count, 1);                                                                      \
  }                                                                                               \
  int cudnnGet##name##WorkspaceSize(Handle*, Unused, Unused, Unused, Unused, int, size_t* size) { \
    return answer(size, size_t{0});                                                               \
  }

extern "C" {

int cublasCreate_v2(Handle** handle) { return answer(handle, new Handle); }
int cublasSetStream_v2(Handle* handle, rig::Stream stream) {
  return answer(&handle->stream, stream);
}

LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasDgemm_v2)
LAUNCHES(cublasSgemmEx)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasDgemmStridedBatched)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasSgemv_v2)
LAUNCHES(cublasDgemv_v2)
LAUNCHES(cublasSdot_v2)
LAUNCHES(cublasDdot_v2)
LAUNCHES(cublasDotEx)

int cublasLtMatmulAlgoGetHeuristic(Unused, Unused, Unused, Unused, Unused, Unused, Unused, int,
                                   Unused, int* count) {
  return answer(count, 1);
}

int cublasLtMatmul(Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused, Unused,
                   Unused, Unused, Unused, Unused, size_t, rig::Stream stream) {
  return launch(__func__, stream);
}

size_t cudnnGetVersion() { return CUDNN_VERSION; }
int cudnnCreate(Handle** handle) { return answer(handle, new Handle); }
int cudnnSetStream(Handle* handle, rig::Stream stream) { return answer(&handle->stream, stream); }

int cudnnGetProperty(int part, int* value) {
  const int parts[] = {CUDNN_MAJOR, CUDNN_MINOR, CUDNN_PATCHLEVEL};
  return answer(value, parts[part]);
}

CONVOLUTION(ConvolutionForward)
CONVOLUTION(ConvolutionBackwardData)
CONVOLUTION(ConvolutionBackwardFilter)
LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationBackwardEx)

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(Handle*, int, int, Unused, Unused,
                                                             Unused, Unused, Unused, size_t* size) {
  return answer(size, size_t{0});
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(Handle*, int, int, Unused, Unused,
                                                         size_t* size) {
  return answer(size, size_t{0});
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(Handle*, int, int, Unused, Unused, Unused,
                                                      Unused, Unused, Unused, Unused,
                                                      size_t* size) {
  return answer(size, size_t{0});
}

}  // extern "C"
