/* A GPU that computes nothing: memory is host memory, small copies are real, kernels are skipped.
   One shared object stands in for the CUDA driver, the runtime, NVML, cuBLAS and NCCL. build.py
   adds every function of theirs that these files leave out, as one that only reports success. */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(hidden)

#define MIB ((size_t)1 << 20)
#define GPU_NAME "NVIDIA Null GPU"
#define RUNTIME_VERSION 13000

/* The machine, from the NULL_GPU_* variables. */
int gpu_count(void);
size_t gpu_bytes(void);
int capability(void);
int driver_version(void);
int device_attribute(int which);
bool has_fault(const char *name);

extern __thread int current_device;
CUresult open_cuda(const char *caller);
bool cuda_is_open(void);
void *new_handle(void);
void *find_entry_point(const char *name);

/* Each process counts only its own allocations. */
extern size_t used_bytes;
void note_write(const void *start, size_t size);
void forget_writes_of(size_t size);

/* The runtime opens CUDA by itself, in whichever call comes first. */
#define OPEN_OR_RETURN()                                                         \
  do {                                                                           \
    if (open_cuda(__func__)) return cudaErrorInitializationError;                \
    if (driver_version() < RUNTIME_VERSION) return cudaErrorInsufficientDriver;  \
  } while (0)

#pragma GCC visibility pop
