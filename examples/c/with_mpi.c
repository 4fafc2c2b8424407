/* One rank a process. MPI starts the processes and hands the id round; Ferrule moves the data.
 *
 *   mpicc with_mpi.c $(pkg-config --cflags --libs ferrule) -o with_mpi && mpirun -n 3 ./with_mpi
 */
#include <mpi.h>
#include <nccl.h>
#include <stdio.h>
#include <stdlib.h>

enum { COUNT = 1000 };

static void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s\n", ncclGetLastError(NULL));
  MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char** argv) {
  /* This buffer is ordinary memory, even on a machine with GPUs. */
  setenv("FERRULE_DEVICE", "host", 1);
  int rank, ranks;
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);

  ncclUniqueId id;
  if (rank == 0) check(ncclGetUniqueId(&id));
  MPI_Bcast(&id, sizeof id, MPI_BYTE, 0, MPI_COMM_WORLD);
  ncclComm_t comm;
  check(ncclCommInitRank(&comm, ranks, id, rank));

  static float data[COUNT];
  for (int i = 0; i < COUNT; i++) data[i] = rank + 1;
  check(ncclAllReduce(data, data, COUNT, ncclFloat, ncclSum, comm, NULL));
  printf("rank %d: sum %g\n", rank, data[COUNT - 1]);

  check(ncclCommDestroy(comm));
  MPI_Finalize();
  return 0;
}
