/* One thread drives four ranks, which sum their buffers.
 *
 *   cc one_process.c $(pkg-config --cflags --libs ferrule) -o one_process && ./one_process
 */
#include <ferrule.h>
#include <stdio.h>
#include <stdlib.h>

enum { RANKS = 4, COUNT = 1000 };

static void check(ncclResult_t result) {
  if (result == ncclSuccess) return;
  fprintf(stderr, "%s\n", ncclGetLastError(NULL));
  exit(1);
}

int main(void) {
  /* These buffers are ordinary memory, even on a machine with GPUs. */
  setenv("FERRULE_DEVICE", "host", 1);
  static float data[RANKS][COUNT];
  for (int rank = 0; rank < RANKS; rank++)
    for (int i = 0; i < COUNT; i++) data[rank][i] = rank + 1;

  ncclComm_t comms[RANKS];
  check(ncclCommInitAll(comms, RANKS, NULL));

  /* Without the group, the first call would wait for ranks that this thread has yet to call for. */
  check(ncclGroupStart());
  for (int rank = 0; rank < RANKS; rank++)
    check(ncclAllReduce(data[rank], data[rank], COUNT, ncclFloat, ncclSum, comms[rank], NULL));
  check(ncclGroupEnd());

  for (int rank = 0; rank < RANKS; rank++) {
    printf("rank %d: sum %g\n", rank, data[rank][COUNT - 1]);
    check(ncclCommDestroy(comms[rank]));
  }
  printf("Ferrule %s\n", ferruleGetVersionString());
  return 0;
}
