/* Copies. What a skipped kernel should have written reads back as zeros.

   torch reuses memory, so such a result would otherwise be whatever lay there before, and vLLM
   takes some results for the sizes of arrays. So the device gives back only exactly what a recent
   copy put there. */
#include "machine.h"

#include <pthread.h>

/* Weights and caches are never read back, and writing them would take real memory. */
#define LARGEST_WRITE MIB
#define REMEMBERED_WRITES 4096

static struct {
  const char *start;
  size_t size;
  bool is_stale;
} writes[REMEMBERED_WRITES];
static size_t write_count;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void note_write(const void *start, size_t size) {
  pthread_mutex_lock(&lock);
  size_t slot = write_count++ % REMEMBERED_WRITES;
  writes[slot].start = start;
  writes[slot].size = size;
  writes[slot].is_stale = false;
  pthread_mutex_unlock(&lock);
}

void forget_writes_of(size_t size) {
  pthread_mutex_lock(&lock);
  for (size_t slot = 0; slot < REMEMBERED_WRITES; slot++)
    if (writes[slot].size == size) writes[slot].is_stale = true;
  pthread_mutex_unlock(&lock);
}

static bool was_written(const char *start, size_t size) {
  bool exactly = false;
  pthread_mutex_lock(&lock);
  for (size_t age = 1; age <= write_count && age <= REMEMBERED_WRITES; age++) {
    size_t slot = (write_count - age) % REMEMBERED_WRITES;
    if (writes[slot].start < start + size && start < writes[slot].start + writes[slot].size) {
      exactly = writes[slot].start == start && writes[slot].size == size && !writes[slot].is_stale;
      break;
    }
  }
  pthread_mutex_unlock(&lock);
  return exactly;
}

cudaError_t cudaMemcpy(void *target, const void *source, size_t size, enum cudaMemcpyKind kind) {
  if (size >= LARGEST_WRITE) return cudaSuccess;
  bool from_device = kind == cudaMemcpyDeviceToHost || kind == cudaMemcpyDeviceToDevice;
  if (from_device && !was_written(source, size))
    memset(target, 0, size);
  else
    memmove(target, source, size);
  if (kind != cudaMemcpyDeviceToHost) note_write(target, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *target, const void *source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy(target, source, size, kind);
}

cudaError_t cudaMemset(void *target, int value, size_t size) {
  if (size >= LARGEST_WRITE) return cudaSuccess;
  memset(target, value, size);
  note_write(target, size);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *target, int value, size_t size, cudaStream_t stream) {
  return cudaMemset(target, value, size);
}
