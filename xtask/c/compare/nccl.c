/* Ferrule, through NCCL's API. */
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "library.h"

#define NCCL(call) ((call) == ncclSuccess ? (void)0 : die(#call, ncclGetLastError(NULL)))

const bool computes = true;
static ncclComm_t comm;
static ncclDataType_t data;

/* Ranks that were started one by one get the id through a file, which rank 0 writes. */
static void share_id(ncclUniqueId* id, const char* path) {
  FILE* file;
  if (rank == 0) {
    NCCL(ncclGetUniqueId(id));
    if (!(file = fopen(path, "w")) || !fwrite(id, sizeof *id, 1, file) || fclose(file))
      die(path, "cannot write the id");
  }
  for (bool is_whole = false; !is_whole; usleep(1000))
    if ((file = fopen(path, "r"))) is_whole = fread(id, sizeof *id, 1, file), fclose(file);
}

void start(void) {
  data = (ncclDataType_t[]){ncclFloat32, ncclFloat16, ncclBfloat16}[type];
  ncclUniqueId id;
  if (getenv("COMPARE_RANK")) {
    rank = atoi(getenv("COMPARE_RANK"));
    share_id(&id, getenv("COMPARE_ID_FILE"));
  } else {
    NCCL(ncclGetUniqueId(&id));
    fork_ranks();
  }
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
