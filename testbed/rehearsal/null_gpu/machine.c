/* What the pretended machine is, and which process has opened CUDA on it. */
#include "machine.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

__thread int current_device;
static pid_t opened_by;

static int setting(const char *name, int fallback) {
  const char *text = getenv(name);
  return text ? atoi(text) : fallback;
}

int gpu_count(void) { return setting("NULL_GPU_COUNT", 1); }
size_t gpu_bytes(void) { return setting("NULL_GPU_MIB", 24 * 1024) * MIB; }
int capability(void) { return setting("NULL_GPU_CAPABILITY", 89); }
int driver_version(void) { return setting("NULL_GPU_DRIVER", RUNTIME_VERSION); }

bool has_fault(const char *name) {
  const char *fault = getenv("NULL_GPU_FAULT");
  return fault && !strcmp(fault, name);
}

int device_attribute(int which) {
  bool data_centre = capability() == 90 || capability() == 100;
  switch (which) {
    case cudaDevAttrMaxThreadsPerBlock:
    case cudaDevAttrMaxBlockDimX:
    case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY:
    case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxRegistersPerBlock:
    case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: return 2000000;
    case cudaDevAttrMultiProcessorCount: return data_centre ? 132 : 128;
    case cudaDevAttrGlobalMemoryBusWidth: return 384;
    case cudaDevAttrL2CacheSize: return 72 * MIB;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return data_centre ? 2048 : 1536;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return data_centre ? 32 : 24;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrCanMapHostMemory: return 1;
    case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 49152;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return data_centre ? 232448 : 101376;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return data_centre ? 233472 : 102400;
    default: return 0;
  }
}

/* Appends each process's first CUDA call, and its Python stack, to the file NULL_GPU_LOG. */
static void log_first_call(const char *caller) {
  static pid_t logged;
  const char *path = getenv("NULL_GPU_LOG");
  if (!path || logged == getpid()) return;
  logged = getpid();
  int file = open(path, O_WRONLY | O_APPEND | O_CREAT, 0644);
  dprintf(file, "%s pid=%d in %s\n", cuda_is_open() ? "opened" : "refused", getpid(), caller);
  void *(*thread_state)(void) = dlsym(RTLD_DEFAULT, "PyGILState_GetThisThreadState");
  void (*dump_stack)(int, void *) = dlsym(RTLD_DEFAULT, "_Py_DumpTraceback");
  if (thread_state && dump_stack && thread_state()) dump_stack(file, thread_state());
  close(file);
}

/* As with the real driver, a fork of a process that opened CUDA cannot use it. */
CUresult open_cuda(const char *caller) {
  if (!opened_by) opened_by = getpid();
  log_first_call(caller);
  return cuda_is_open() && !has_fault("failed-init") ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

bool cuda_is_open(void) { return opened_by == getpid(); }

void *new_handle(void) { return calloc(1, 64); }

/* Callers ask for a function by its plain name, and expect its newest version. */
void *find_entry_point(const char *name) {
  char newer[160];
  snprintf(newer, sizeof newer, "%s_v2", name);
  void *function = dlsym(RTLD_DEFAULT, newer);
  return function ? function : dlsym(RTLD_DEFAULT, name);
}
