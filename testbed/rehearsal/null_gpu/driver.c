/* The driver API, as Triton and statically linked runtimes use it. */
#include "machine.h"

CUresult cuInit(unsigned flags) { return open_cuda(__func__); }

CUresult cuDriverGetVersion(int *version) {
  *version = driver_version();
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress_v2(const char *name, void **function, int version, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *found) {
  *function = find_entry_point(name);
  if (found) *found = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

/* The driver's private interface, whose layout is not published. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_FOUND; }

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = cudaGetErrorString((cudaError_t)error);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **name) {
  *name = cudaGetErrorName((cudaError_t)error);
  return CUDA_SUCCESS;
}

/* Devices and contexts */

CUresult cuDeviceGetCount(int *count) {
  *count = gpu_count();
  return cuda_is_open() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult cuDeviceGet(CUdevice *device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  *value = device_attribute(which);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice *device) {
  *device = current_device;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)(size_t)cuda_is_open();
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *active) {
  *flags = 0;
  *active = cuda_is_open();
  return CUDA_SUCCESS;
}

/* Kernels. A function's handle is its name. */

CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  *module = new_handle();
  return has_fault("old-compiler") ? CUDA_ERROR_UNSUPPORTED_PTX_VERSION : CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule *module, const char *path) { return cuModuleLoadData(module, path); }

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  *function = (CUfunction)strdup(name);
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction function) {
  switch (which) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = 1024; break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = 32; break;
    default: *value = 0;
  }
  return CUDA_SUCCESS;
}

/* The one kernel that runs. vLLM reads from it how many tokens each request gained, and no job
   ends on zero. It ignores chunked prefill, so prompts must be short. */
CUresult cuLaunchKernelEx(const CUlaunchConfig *launch, CUfunction function, void **arguments,
                          void **extra) {
  if (!function || strcmp((char *)function, "_get_num_sampled_and_rejected_kernel"))
    return CUDA_SUCCESS;
  int *sampled = *(int **)arguments[0], *rejected = *(int **)arguments[1];
  for (unsigned request = 0; request < launch->gridDimX; request++) {
    sampled[request] = 1;
    rejected[request] = 0;
  }
  /* The sampled ids may lie exactly where an earlier copy did, whose bytes are no token. */
  forget_writes_of(launch->gridDimX * sizeof(int64_t));
  note_write(sampled, launch->gridDimX * sizeof *sampled);
  return CUDA_SUCCESS;
}
