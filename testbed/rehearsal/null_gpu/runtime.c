/* The runtime API, as torch and vLLM's kernels use it. */
#include "machine.h"

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *found) {
  OPEN_OR_RETURN();
  *function = find_entry_point(name);
  if (found) *found = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
  *version = driver_version();
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int *version) {
  *version = RUNTIME_VERSION;
  return cudaSuccess;
}

/* The worker tells faults apart by these words, so they are CUDA's own. */
const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorUnsupportedPtxVersion:
      return "the provided PTX was compiled with an unsupported toolchain.";
    default: return "the null GPU cannot do that";
  }
}

const char *cudaGetErrorName(cudaError_t error) { return "cudaErrorNullGpu"; }

/* Devices */

cudaError_t cudaGetDeviceCount(int *count) {
  OPEN_OR_RETURN();
  *count = gpu_count();
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *device) {
  OPEN_OR_RETURN();
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  OPEN_OR_RETURN();
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
  OPEN_OR_RETURN();
  *value = device_attribute(which);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  OPEN_OR_RETURN();
#define OF(name) device_attribute(cudaDevAttr##name)
  *properties = (struct cudaDeviceProp){
      .name = GPU_NAME,
      .totalGlobalMem = gpu_bytes(),
      .major = OF(ComputeCapabilityMajor),
      .minor = OF(ComputeCapabilityMinor),
      .warpSize = OF(WarpSize),
      .multiProcessorCount = OF(MultiProcessorCount),
      .maxThreadsPerBlock = OF(MaxThreadsPerBlock),
      .maxThreadsPerMultiProcessor = OF(MaxThreadsPerMultiProcessor),
      .maxBlocksPerMultiProcessor = OF(MaxBlocksPerMultiprocessor),
      .maxThreadsDim = {OF(MaxBlockDimX), OF(MaxBlockDimY), OF(MaxBlockDimZ)},
      .maxGridSize = {OF(MaxGridDimX), OF(MaxGridDimY), OF(MaxGridDimZ)},
      .sharedMemPerBlock = OF(MaxSharedMemoryPerBlock),
      .sharedMemPerBlockOptin = OF(MaxSharedMemoryPerBlockOptin),
      .sharedMemPerMultiprocessor = OF(MaxSharedMemoryPerMultiprocessor),
      .regsPerBlock = OF(MaxRegistersPerBlock),
      .regsPerMultiprocessor = OF(MaxRegistersPerMultiprocessor),
      .l2CacheSize = OF(L2CacheSize),
      .unifiedAddressing = OF(UnifiedAddressing),
      .canMapHostMemory = OF(CanMapHostMemory),
      .memoryBusWidth = OF(GlobalMemoryBusWidth),
  };
  return cudaSuccess;
}

/* Streams and events. All work is done at once, so there is never anything to wait for. */

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
  OPEN_OR_RETURN();
  *stream = new_handle();
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
  return cudaStreamCreateWithFlags(stream, flags);
}

/* Events and captures are too many to allocate, and nothing reads through their handles. */
static char shared_handle[64];

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  OPEN_OR_RETURN();
  *event = (cudaEvent_t)shared_handle;
  return cudaSuccess;
}

/* Autotuners divide by this, and repeat a kernel the more often, the faster it seems. */
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = 50;
  return cudaSuccess;
}

/* Graphs */

static unsigned long long open_capture, captures;

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
  open_capture = ++captures;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
  open_capture = 0;
  *graph = new_handle();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = open_capture ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **dependencies,
                                     const cudaGraphEdgeData **edges, size_t *dependency_count) {
  if (id) *id = open_capture;
  if (graph) *graph = (cudaGraph_t)shared_handle;
  if (dependency_count) *dependency_count = 0;
  return cudaStreamIsCapturing(stream, status);
}

/* torch warns of a graph with no nodes. */
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *executable, cudaGraph_t graph,
                                          unsigned long long flags) {
  *executable = new_handle();
  return cudaSuccess;
}

/* Kernels */

void **__cudaRegisterFatBinary(void *binary) { return new_handle(); }

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024,
      .numRegs = 32,
      .ptxVersion = capability() < 90 ? 80 : capability(),
      .binaryVersion = capability(),
  };
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *function, int block_size, size_t shared_bytes, unsigned flags) {
  *blocks = 2;
  return cudaSuccess;
}
