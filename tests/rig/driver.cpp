// The part of libcuda that Triton, Inductor's static launcher and torch's own checks use.
#include <cuda.h>
#include <cupti_driver_cbid.h>

#include <cstring>

#include "device.h"

namespace {
// A handle only has to differ from null.
char token;
template <class Handle>
CUresult hand_out(Handle* handle) {
  *handle = reinterpret_cast<Handle>(&token);
  return CUDA_SUCCESS;
}

template <class Result, class Value>
CUresult answer(Result* result, Value value) {
  *result = value;
  return CUDA_SUCCESS;
}
}  // namespace

// These are the figures of an A100. The runtime numbers its attributes in the same way.
int rig::attribute(int which) {
  switch (which) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return 8;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 108;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK: return 65536;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 49152;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return 166912;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return 167936;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 40 << 20;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 5120;
    // At one cycle a nanosecond, `torch.cuda._sleep` takes nanoseconds.
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1'000'000;
    default: return 0;
  }
}

CUresult cuDriverGetVersion(int* version) { return answer(version, CUDA_VERSION); }
CUresult cuDeviceGetCount(int* count) { return answer(count, rig::device_count()); }
CUresult cuDeviceGet(CUdevice* device, int index) { return answer(device, index); }
CUresult cuCtxGetDevice(CUdevice* device) { return answer(device, rig::current_device()); }
CUresult cuCtxGetCurrent(CUcontext* context) { return hand_out(context); }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return hand_out(context); }
CUresult cuGetErrorString(CUresult, const char** text) { return answer(text, "rig driver error"); }

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* active) {
  *flags = 0;
  return answer(active, 1);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) {
  return answer(value, rig::attribute(which));
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute which, CUdeviceptr pointer) {
  if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  return answer(static_cast<CUdeviceptr*>(value), pointer);
}

// The libraries that have a runtime linked into them ask for this first, and so fail cleanly.
CUresult cuGetExportTable(const void**, const CUuuid*) { return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuModuleLoad(CUmodule* module, const char*) { return hand_out(module); }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return hand_out(module); }

// A function is nothing but its name.
CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char* name) {
  return answer(function, reinterpret_cast<CUfunction>(strdup(name)));
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) return answer(value, 1024);
  return answer(value, which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0);
}

CUresult cuLaunchKernel(CUfunction function, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream stream, void**, void**) {
  RIG_COUNT();
  RIG_DRIVER_CALL(cuLaunchKernel);
  rig::submit(rig::kernel(reinterpret_cast<const char*>(function), stream));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void**, void**) {
  RIG_COUNT();
  RIG_DRIVER_CALL(cuLaunchKernelEx);
  rig::submit(rig::kernel(reinterpret_cast<const char*>(function), config->hStream));
  return CUDA_SUCCESS;
}
