/* Any MPI. Its default handler ends the job on an error. */
#include <mpi.h>
#include <stdlib.h>

#include "library.h"

const bool computes = true;

void start(void) {
  const char* given = getenv("OMPI_COMM_WORLD_RANK");
  if (!given) given = getenv("PMI_RANK");
  if (!given) die("start", "the launcher gave no rank");
  rank = atoi(given);
  pin();
  MPI_Init(NULL, NULL);
  int size;
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  if (size != ranks) die("start", "the launcher belongs to another MPI");
}

int finish(void) { return MPI_Finalize(); }

void* allocate(size_t bytes) { return aligned_alloc(4096, bytes); }

double largest(double value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return value;
}

void call(void* in, void* out, size_t count) {
  MPI_Comm all = MPI_COMM_WORLD;
  int n = (int)count;
  switch (collective) {
    case ALL_REDUCE: MPI_Allreduce(in, out, n, MPI_FLOAT, MPI_SUM, all); break;
    case ALL_GATHER: MPI_Allgather(in, n, MPI_FLOAT, out, n, MPI_FLOAT, all); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, n, MPI_FLOAT, MPI_SUM, all); break;
    case BROADCAST: MPI_Bcast(rank ? out : in, n, MPI_FLOAT, 0, all); break;
    case REDUCE: MPI_Reduce(in, out, n, MPI_FLOAT, MPI_SUM, 0, all); break;
    default: MPI_Alltoall(in, n, MPI_FLOAT, out, n, MPI_FLOAT, all);
  }
}
