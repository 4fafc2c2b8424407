/* Times a collective between two processes on two builds of the library, which take turns.
 *
 *   overhead LIBRARY LIBRARY BYTES TURNS CALLS allreduce|allgather|broadcast
 *
 * Prints a line for each turn: the nanoseconds that a call took on each library. Each turn makes
 * new communicators, since where their memory happens to lie matters as much as the difference. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <nccl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { MOST_COUNT = 4 << 20 };
static enum { ALL_REDUCE, ALL_GATHER, BROADCAST } collective;

#define MUST(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "overhead: %s is false\n", #condition), exit(1)))
#define FIND(library, name) ((__typeof__(&name))dlsym(library, #name))

static struct {
  pthread_barrier_t barrier;
  ncclUniqueId id;
}* shared;

static double nanoseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1e9 + now.tv_nsec;
}

/* Moves to the `number`th core that this process may use. */
static void pin(int number) {
  cpu_set_t cores;
  MUST(!sched_getaffinity(0, sizeof cores, &cores) && CPU_COUNT(&cores) >= 2);
  for (int core = 0; core < CPU_SETSIZE; core++)
    if (CPU_ISSET(core, &cores) && number-- != 0) CPU_CLR(core, &cores);
  MUST(!sched_setaffinity(0, sizeof cores, &cores));
}

static double turn(void* library, int rank, size_t count, int calls) {
  /* Where a buffer lies within a page matters too. */
  static _Alignas(4096) float input[MOST_COUNT], output[2 * MOST_COUNT];
  ncclComm_t comm;
  if (rank == 0) MUST(!FIND(library, ncclGetUniqueId)(&shared->id));
  pthread_barrier_wait(&shared->barrier);
  MUST(!FIND(library, ncclCommInitRank)(&comm, 2, shared->id, rank));
  __typeof__(&ncclAllReduce) all_reduce = FIND(library, ncclAllReduce);
  __typeof__(&ncclAllGather) all_gather = FIND(library, ncclAllGather);
  __typeof__(&ncclBroadcast) broadcast = FIND(library, ncclBroadcast);
  for (size_t i = 0; i < count; i++) input[i] = rank + 1, output[i] = output[count + i] = 0;
  double start = 0;
  for (int call = -calls / 4 - 2; call < calls; call++) {
    if (call == 0) start = nanoseconds();
    if (collective == ALL_REDUCE)
      MUST(!all_reduce(input, output, count, ncclFloat, ncclSum, comm, NULL));
    else if (collective == ALL_GATHER)
      MUST(!all_gather(input, output, count, ncclFloat, comm, NULL));
    else
      MUST(!broadcast(input, output, count, ncclFloat, call & 1, comm, NULL));
  }
  double time = (nanoseconds() - start) / calls;
  if (collective == ALL_REDUCE) MUST(output[count - 1] == 3);
  if (collective == ALL_GATHER) MUST(output[count - 1] == 1 && output[2 * count - 1] == 2);
  if (collective == BROADCAST) MUST(output[count - 1] == 1 + (calls - 1) % 2);
  MUST(!FIND(library, ncclCommDestroy)(comm));
  return time;
}

int main(int argc, char** argv) {
  MUST(argc == 7);
  if (!strcmp(argv[6], "allgather")) collective = ALL_GATHER;
  if (!strcmp(argv[6], "broadcast")) collective = BROADCAST;
  const size_t count = atol(argv[3]) / sizeof(float);
  const int calls = atoi(argv[5]);
  MUST(0 < count && count <= MOST_COUNT && calls > 0);
  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pthread_barrierattr_t between_processes;
  pthread_barrierattr_init(&between_processes);
  pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&shared->barrier, &between_processes, 2);

  const int rank = fork() == 0;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  /* A rank that fails leaves the other at the barrier. */
  alarm(600);
  pin(rank);
  void* libraries[2];
  for (int i = 0; i < 2; i++) MUST(libraries[i] = dlopen(argv[1 + i], RTLD_NOW | RTLD_LOCAL));
  MUST(FIND(libraries[0], ncclAllReduce) != FIND(libraries[1], ncclAllReduce));
  for (int number = 0; number < atoi(argv[4]); number++) {
    double times[2];
    for (int i = number; i < number + 2; i++)
      times[i % 2] = turn(libraries[i % 2], rank, count, calls);
    if (rank == 0) printf("%f %f\n", times[0], times[1]);
  }
  int status = 0;
  return rank == 0 && (wait(&status) < 0 || status != 0);
}
