/* Kernels in CUTLASS's CuTe language. Their library holds a CUDA runtime of its own, which needs
   the driver's private interface. They call it by these names, and a preloaded name wins. */
#include "machine.h"

int cuda_dialect_init_library_once() { return 0; }

cudaError_t _cudaGetDevice(int *device) { return cudaGetDevice(device); }

cudaError_t _cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
  return cudaDeviceGetAttribute(value, which, device);
}

CUresult _cuKernelGetAttribute(int *value, CUfunction_attribute which) {
  return cuFuncGetAttribute(value, which, NULL);
}

cudaError_t _cudaFuncSetAttribute() { return cudaSuccess; }

cudaError_t _cudaLaunchKernelEx() { return cudaSuccess; }
