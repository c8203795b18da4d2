/* NVML, which describes the GPUs without opening CUDA. A handle is the GPU's number plus one. */
#include "machine.h"

#include <stdio.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, P2P_NOT_SUPPORTED = 5 };

int nvmlInit(void) { return SUCCESS; }
int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlShutdown(void) { return SUCCESS; }

int nvmlSystemGetDriverVersion(char *version, unsigned length) {
  const char *release = getenv("NULL_GPU_RELEASE");
  snprintf(version, length, "%s", release ? release : "580.65.06");
  return SUCCESS;
}

int nvmlSystemGetCudaDriverVersion_v2(int *version) {
  *version = driver_version();
  return SUCCESS;
}

int nvmlDeviceGetCount_v2(unsigned *count) {
  *count = gpu_count();
  return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, size_t *gpu) {
  *gpu = index + 1;
  return (int)index < gpu_count() ? SUCCESS : INVALID_ARGUMENT;
}

int nvmlDeviceGetName(size_t gpu, char *name, unsigned length) {
  snprintf(name, length, GPU_NAME);
  return SUCCESS;
}

int nvmlDeviceGetUUID(size_t gpu, char *uuid, unsigned length) {
  snprintf(uuid, length, "GPU-00000000-0000-0000-0000-%012zu", gpu);
  return SUCCESS;
}

int nvmlDeviceGetCudaComputeCapability(size_t gpu, int *major, int *minor) {
  *major = capability() / 10;
  *minor = capability() % 10;
  return SUCCESS;
}

typedef struct {
  unsigned long long total, free, used;
} Memory;

int nvmlDeviceGetMemoryInfo(size_t gpu, Memory *memory) {
  *memory = (Memory){gpu_bytes(), gpu_bytes() - used_bytes, used_bytes};
  return SUCCESS;
}

int nvmlDeviceGetP2PStatus(size_t gpu, size_t peer, int kind, int *status) {
  *status = P2P_NOT_SUPPORTED;
  return SUCCESS;
}

int nvmlDeviceGetGpuFabricInfoV(size_t gpu, void *fabric) { return NOT_SUPPORTED; }
