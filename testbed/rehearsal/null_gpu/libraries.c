/* cuBLAS and NCCL: only the calls whose results are read. Products and collectives are skipped. */
#include "machine.h"

#include <nccl.h>

int cublasCreate_v2(void **handle) {
  *handle = new_handle();
  return 0;
}

int cublasLtCreate(void **handle) { return cublasCreate_v2(handle); }

int cublasLtMatmulAlgoGetHeuristic(void *handle, void *operation, void *a, void *b, void *c, void *d,
                                   void *preference, int wanted, void *algorithms, int *found) {
  *found = 1;
  return 0;
}

ncclResult_t ncclGetVersion(int *version) {
  *version = NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *group, int size, ncclUniqueId id, int rank) {
  *group = new_handle();
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *group, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  return ncclCommInitRank(group, size, id, rank);
}

ncclResult_t ncclCommSplit(ncclComm_t whole, int colour, int key, ncclComm_t *part,
                           ncclConfig_t *config) {
  *part = new_handle();
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t group, ncclResult_t *error) {
  *error = ncclSuccess;
  return ncclSuccess;
}
