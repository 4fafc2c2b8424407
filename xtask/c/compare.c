/* The timing loop of `cargo xtask compare`, built once for MPI (-DWITH_MPI) and once for NCCL's
 * API.
 *
 *   compare RANKS COLLECTIVE unchanged|rewritten malloc|ncclMemAlloc BYTES...
 *
 * Runs float32 (sum, root 0) out of place. BYTES is the size of the call's larger buffer. For each
 * size, rank 0 prints "time BYTES MICROSECONDS": the median over batches of the slowest rank's mean
 * time for a call. A wrong result ends the run with status 3. */
#define _GNU_SOURCE
#include <math.h>
#include <sched.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum collective { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE, ALL_TO_ALL, KINDS };
static const char* const names[KINDS] = {"all_reduce", "all_gather", "reduce_scatter",
                                         "broadcast",  "reduce",     "alltoall"};
enum { BATCHES = 5, WRONG_RESULT = 3 };
static const double batch_seconds = 0.01;

static int rank, ranks;
static enum collective collective;
static bool rewritten, library_memory;

static void die(const char* what, const char* why) {
  fprintf(stderr, "rank %d: %s: %s\n", rank, what, why);
  exit(1);
}

/* Binds to allowed core number `rank` mod their count, before the library starts, as launchers do.
 */
static void pin(void) {
  cpu_set_t allowed, chosen;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) die("pinning", "cannot read the affinity");
  CPU_ZERO(&chosen);
  for (int core = 0, skip = rank % CPU_COUNT(&allowed); !CPU_COUNT(&chosen); core++)
    if (CPU_ISSET(core, &allowed) && skip-- == 0) CPU_SET(core, &chosen);
  if (sched_setaffinity(0, sizeof chosen, &chosen)) die("pinning", "cannot set the affinity");
}

#ifdef WITH_MPI
#include <mpi.h>

static void start(void) {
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

static int finish(void) { return MPI_Finalize(); }

static float* allocate(size_t bytes) { return aligned_alloc(4096, bytes); }

static double largest(double value) {
  MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return value;
}

/* MPI's default handler ends the job on an error. */
static inline void call(float* in, float* out, size_t count) {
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

#else
#include <nccl.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#define NCCL(call) ((call) == ncclSuccess ? (void)0 : die(#call, ncclGetLastError(NULL)))

static ncclComm_t comm;

/* Returns in each rank's process; the parent waits for them, as mpirun does. */
static void start(void) {
  ncclUniqueId id;
  NCCL(ncclGetUniqueId(&id));
  for (rank = 0; rank < ranks; rank++) {
    pid_t child = fork();
    if (child < 0) die("start", "cannot fork");
    if (child) continue;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pin();
    NCCL(ncclCommInitRank(&comm, ranks, id, rank));
    return;
  }
  for (int status; wait(&status) > 0;)
    if (status) exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
  exit(0);
}

static int finish(void) { return ncclCommDestroy(comm); }

static float* allocate(size_t bytes) {
  if (!library_memory) return aligned_alloc(4096, bytes);
  void* memory;
  NCCL(ncclMemAlloc(&memory, bytes));
  return memory;
}

static double largest(double value) {
  NCCL(ncclAllReduce(&value, &value, 1, ncclDouble, ncclMax, comm, NULL));
  return value;
}

/* Broadcast is in place on the root, the only form that MPI has. */
static inline void call(float* in, float* out, size_t n) {
  switch (collective) {
    case ALL_REDUCE: NCCL(ncclAllReduce(in, out, n, ncclFloat, ncclSum, comm, NULL)); break;
    case ALL_GATHER: NCCL(ncclAllGather(in, out, n, ncclFloat, comm, NULL)); break;
    case REDUCE_SCATTER: NCCL(ncclReduceScatter(in, out, n, ncclFloat, ncclSum, comm, NULL)); break;
    case BROADCAST: NCCL(ncclBcast(rank ? out : in, n, ncclFloat, 0, comm, NULL)); break;
    case REDUCE: NCCL(ncclReduce(in, out, n, ncclFloat, ncclSum, 0, comm, NULL)); break;
    default: NCCL(ncclAlltoAll(in, out, n, ncclFloat, comm, NULL));
  }
}
#endif

static int input_blocks(void) {
  return collective == REDUCE_SCATTER || collective == ALL_TO_ALL ? ranks : 1;
}

static int output_blocks(void) {
  return collective == ALL_GATHER || collective == ALL_TO_ALL ? ranks : 1;
}

/* Counts the fillings of the input, so that a stale result is a wrong one. */
static unsigned generation;

/* Element `i` of rank r's input is this plus r: whole numbers, whose sums are exact in any order.
 */
static inline float base(unsigned i) { return (int)((i + (i >> 12) + generation) & 0xfff); }

static void fill(float* in, unsigned elements) {
  generation++;
  for (unsigned i = 0; i < elements; i++) in[i] = base(i) + rank;
}

static void check(const float* out, unsigned count) {
  if ((collective == BROADCAST && rank == 0) || (collective == REDUCE && rank != 0)) return;
  bool sums = collective == ALL_REDUCE || collective == REDUCE_SCATTER || collective == REDUCE;
  unsigned first = input_blocks() > 1 ? rank * count : 0, wrong = 0;
  for (int block = 0; block < output_blocks(); block++, out += count) {
    float times = sums ? ranks : 1, plus = sums ? ranks * (ranks - 1) / 2 : block;
    for (unsigned i = 0; i < count; i++) wrong += out[i] != base(first + i) * times + plus;
  }
  if (!wrong) return;
  fprintf(stderr, "rank %d: %u wrong elements in %s of %u\n", rank, wrong, names[collective],
          count);
  exit(WRONG_RESULT);
}

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Seconds that the slowest rank spends in `calls` calls. Rewriting the input is not counted. */
static double batch(float* in, float* out, size_t count, long calls) {
  double spent = 0;
  largest(0);
  if (rewritten) {
    for (long i = 0; i < calls; i++) {
      fill(in, count * input_blocks());
      double begin = now();
      call(in, out, count);
      spent += now() - begin;
    }
  } else {
    double begin = now();
    for (long i = 0; i < calls; i++) call(in, out, count);
    spent = now() - begin;
  }
  return largest(spent);
}

static int rising(const void* a, const void* b) {
  return (*(const double*)a > *(const double*)b) - (*(const double*)a < *(const double*)b);
}

static double measure(float* in, float* out, size_t bytes) {
  size_t blocks = input_blocks() > output_blocks() ? input_blocks() : output_blocks();
  size_t count = bytes / sizeof(float) / blocks;
  if (count == 0) count = 1;
  fill(in, count * input_blocks());
  call(in, out, count);

  /* Warms up while finding how many calls fill a batch. All ranks see the same times. */
  long calls = 1;
  double spent;
  while ((spent = batch(in, out, count, calls)) < batch_seconds / 2) calls *= 2;
  calls = ceil(calls * batch_seconds / spent);

  /* New inputs, so that only a timed call can leave the right result. */
  fill(in, count * input_blocks());
  double times[BATCHES];
  for (int i = 0; i < BATCHES; i++) times[i] = batch(in, out, count, calls) / calls;
  check(out, count);
  qsort(times, BATCHES, sizeof *times, rising);
  return times[BATCHES / 2];
}

int main(int argc, char** argv) {
  if (argc < 6) die("usage", "RANKS COLLECTIVE unchanged|rewritten malloc|ncclMemAlloc BYTES...");
  ranks = atoi(argv[1]);
  while (strcmp(argv[2], names[collective]))
    if (++collective == KINDS) die(argv[2], "no such collective");
  rewritten = !strcmp(argv[3], "rewritten");
  library_memory = !strcmp(argv[4], "ncclMemAlloc");
  size_t room = ranks * sizeof(float);
  for (int i = 5; i < argc; i++)
    if (strtoull(argv[i], NULL, 10) > room) room = strtoull(argv[i], NULL, 10);
  room = (room + 4095) / 4096 * 4096;

  start();
  float *in = allocate(room), *out = allocate(room);
  if (!in || !out) die("buffers", "out of memory");
  for (int i = 5; i < argc; i++) {
    double seconds = measure(in, out, strtoull(argv[i], NULL, 10));
    if (rank == 0) printf("time %s %.4f\n", argv[i], seconds * 1e6);
    fflush(stdout);
  }
  return finish();
}
