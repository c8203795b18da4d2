/* Device memory: host pages that cost nothing until they are touched, and a count of them. */
#include "machine.h"

#include <pthread.h>
#include <sys/mman.h>

#define CONTEXT_BYTES (400 * MIB)
#define GRANULARITY (2 * MIB)
#define MOST_BLOCKS (1 << 14)

typedef struct {
  char *start;
  size_t size;
  bool on_device;
} Block;

size_t used_bytes;
static Block blocks[MOST_BLOCKS];
static int block_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static size_t free_bytes(void) { return gpu_bytes() - CONTEXT_BYTES - used_bytes; }

static char *map_pages(size_t size) {
  return mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
}

static cudaError_t allocate(void **pointer, size_t size, bool on_device) {
  if (on_device && size > free_bytes()) return cudaErrorMemoryAllocation;
  char *start = map_pages(size + 1);
  if (start == MAP_FAILED) return cudaErrorMemoryAllocation;
  pthread_mutex_lock(&lock);
  int slot = 0;
  while (slot < block_count && blocks[slot].start) slot++;
  if (slot == MOST_BLOCKS) abort();
  if (slot == block_count) block_count++;
  blocks[slot] = (Block){start, size, on_device};
  if (on_device) used_bytes += size;
  pthread_mutex_unlock(&lock);
  *pointer = start;
  return cudaSuccess;
}

static Block *block_of(const char *pointer) {
  for (Block *block = blocks; block < blocks + block_count; block++)
    if (block->start && pointer >= block->start && pointer <= block->start + block->size)
      return block;
  return NULL;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
  OPEN_OR_RETURN();
  return allocate(pointer, size, true);
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
  OPEN_OR_RETURN();
  return allocate(pointer, size, false);
}

cudaError_t cudaFree(void *pointer) {
  OPEN_OR_RETURN();
  pthread_mutex_lock(&lock);
  Block *block = block_of(pointer);
  if (block) {
    if (block->on_device) used_bytes -= block->size;
    munmap(block->start, block->size + 1);
    block->start = NULL;
  }
  pthread_mutex_unlock(&lock);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) { return cudaFree(pointer); }

cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
  OPEN_OR_RETURN();
  *total = gpu_bytes();
  *free = free_bytes();
  /* Another tenant of the GPU, who leaves while the model loads. */
  if (has_fault("neighbour") && used_bytes < 64 * MIB) *free -= gpu_bytes() / 20;
  return cudaSuccess;
}

/* Pointers */

cudaError_t cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) {
  *on_device = on_host;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
  OPEN_OR_RETURN();
  Block *block = block_of(pointer);
  *found = (struct cudaPointerAttributes){
      .device = current_device, .devicePointer = (void *)pointer, .hostPointer = (void *)pointer};
  if (block) found->type = block->on_device ? cudaMemoryTypeDevice : cudaMemoryTypeHost;
  return cudaSuccess;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
  if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = pointer;
  return CUDA_SUCCESS;
}

/* Virtual memory, for the KV cache that vLLM 0.35 grows in place. A handle is its size. */

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *properties,
                                       CUmemAllocationGranularity_flags flags) {
  *granularity = GRANULARITY;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr wish,
                             unsigned long long flags) {
  *pointer = ((size_t)map_pages(size + GRANULARITY) + GRANULARITY - 1) & -GRANULARITY;
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  if (size > free_bytes()) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = size;
  used_bytes += size;
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  used_bytes -= handle;
  return CUDA_SUCCESS;
}
