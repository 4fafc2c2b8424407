/* Ferrule, through NCCL's API. */
#include <nccl.h>
#include <stdlib.h>

#include "library.h"

#define NCCL(call) ((call) == ncclSuccess ? (void)0 : die(#call, ncclGetLastError(NULL)))

const bool computes = true;
static ncclComm_t comm;
static ncclDataType_t data;

void start(void) {
  data = (ncclDataType_t[]){ncclFloat32, ncclFloat16, ncclBfloat16}[type];
  ncclUniqueId id;
  NCCL(ncclGetUniqueId(&id));
  fork_ranks();
  pin();
  NCCL(ncclCommInitRank(&comm, ranks, id, rank));
}

int finish(void) { return ncclCommDestroy(comm); }

void* allocate(size_t bytes) {
  if (!library_memory) return aligned_alloc(4096, bytes);
  void* memory;
  NCCL(ncclMemAlloc(&memory, bytes));
  return memory;
}

double largest(double value) {
  NCCL(ncclAllReduce(&value, &value, 1, ncclDouble, ncclMax, comm, NULL));
  return value;
}

void call(void* in, void* out, size_t n) {
  switch (collective) {
    case ALL_REDUCE: NCCL(ncclAllReduce(in, out, n, data, ncclSum, comm, NULL)); break;
    case ALL_GATHER: NCCL(ncclAllGather(in, out, n, data, comm, NULL)); break;
    case REDUCE_SCATTER: NCCL(ncclReduceScatter(in, out, n, data, ncclSum, comm, NULL)); break;
    case BROADCAST: NCCL(ncclBcast(rank ? out : in, n, data, 0, comm, NULL)); break;
    case REDUCE: NCCL(ncclReduce(in, out, n, data, ncclSum, 0, comm, NULL)); break;
    default: NCCL(ncclAlltoAll(in, out, n, data, comm, NULL));
  }
}
