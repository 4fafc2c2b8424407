/* The timing loop of `cargo xtask compare`, linked with one library of this folder.
 *
 *   PROGRAM RANKS COLLECTIVE TYPE unchanged|rewritten malloc|ncclMemAlloc BYTES...
 *
 * BYTES is the size of the call's larger buffer. For each size, rank 0 prints "time BYTES
 * MICROSECONDS": the median over batches of the slowest rank's mean time for a call. Before that,
 * each batch has a line "batch MICROSECONDS BEFORE AFTER", with the microseconds of a `round_trip`
 * on either side of it. A wrong result ends the run with status 3. Buffers start COMPARE_OFFSET
 * bytes into a page. */
#define _GNU_SOURCE
#include <math.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "library.h"

static const char* const collectives[KINDS] = {"all_reduce", "all_gather", "reduce_scatter",
                                               "broadcast",  "reduce",     "alltoall"};
static const char* const types[TYPES] = {"float32", "float16", "bfloat16"};
enum { BATCHES = 5, WRONG_RESULT = 3 };
static double batch_seconds = 0.01;

int rank, ranks;
enum collective collective;
enum type type;
bool library_memory;
static bool rewritten;

void die(const char* what, const char* why) {
  fprintf(stderr, "rank %d: %s: %s\n", rank, what, why);
  exit(1);
}

void fork_ranks(void) {
  for (rank = 0; rank < ranks; rank++) {
    pid_t child = fork();
    if (child < 0) die("start", "cannot fork");
    if (child == 0) return (void)prctl(PR_SET_PDEATHSIG, SIGKILL);
  }
  for (int status; wait(&status) > 0;)
    if (status) exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
  exit(0);
}

void pin(void) {
  cpu_set_t allowed, chosen;
  if (sched_getaffinity(0, sizeof allowed, &allowed)) die("pinning", "cannot read the affinity");
  CPU_ZERO(&chosen);
  for (int core = 0, skip = rank % CPU_COUNT(&allowed); !CPU_COUNT(&chosen); core++)
    if (CPU_ISSET(core, &allowed) && skip-- == 0) CPU_SET(core, &chosen);
  if (sched_setaffinity(0, sizeof chosen, &chosen)) die("pinning", "cannot set the affinity");
}

int input_blocks(void) {
  return collective == REDUCE_SCATTER || collective == ALL_TO_ALL ? ranks : 1;
}

int output_blocks(void) { return collective == ALL_GATHER || collective == ALL_TO_ALL ? ranks : 1; }

/* Counts the fillings of the input, so that a stale result is a wrong one. */
static unsigned generation;

/* Element `i` of rank r's input is this plus r: whole numbers above 0, whose sums are exact in any
 * order. In 16 bits they are so for up to 8 ranks. */
static inline float base(unsigned i, unsigned mask) {
  return (int)((i + (i >> 12) + generation) & mask) + 1;
}

/* Such a number as a 16-bit float. */
static inline uint16_t narrow(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return type == BFLOAT16 ? bits >> 16 : (bits >> 13) - ((127 - 15) << 10);
}

static void fill(void* in, unsigned elements) {
  generation++;
  if (type == FLOAT32)
    for (unsigned i = 0; i < elements; i++) ((float*)in)[i] = base(i, 0xfff) + rank;
  else
    for (unsigned i = 0; i < elements; i++) ((uint16_t*)in)[i] = narrow(base(i, 0xf) + rank);
}

static void check(const void* out, unsigned count) {
  if ((collective == BROADCAST && rank == 0) || (collective == REDUCE && rank != 0)) return;
  bool sums = collective == ALL_REDUCE || collective == REDUCE_SCATTER || collective == REDUCE;
  unsigned first = input_blocks() > 1 ? rank * count : 0, wrong = 0;
  for (size_t block = 0; block < (size_t)output_blocks(); block++) {
    float times = sums ? ranks : 1, plus = sums ? ranks * (ranks - 1) / 2 : (int)block;
    const float* wide = (const float*)out + block * count;
    const uint16_t* halves = (const uint16_t*)out + block * count;
    if (type == FLOAT32)
      for (unsigned i = 0; i < count; i++)
        wrong += wide[i] != base(first + i, 0xfff) * times + plus;
    else
      for (unsigned i = 0; i < count; i++)
        wrong += halves[i] != narrow(base(first + i, 0xf) * times + plus);
  }
  if (!wrong) return;
  fprintf(stderr, "rank %d: %u wrong elements in %s of %u\n", rank, wrong, collectives[collective],
          count);
  exit(WRONG_RESULT);
}

double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec + time.tv_nsec * 1e-9;
}

/* Seconds that the slowest rank spends in `calls` calls. Rewriting the input is not counted. */
static double batch(void* in, void* out, size_t count, long calls) {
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

static double measure(void* in, void* out, size_t bytes) {
  size_t blocks = input_blocks() > output_blocks() ? input_blocks() : output_blocks();
  size_t count = bytes / (type == FLOAT32 ? 4 : 2) / blocks;
  if (count == 0) count = 1;
  fill(in, count * input_blocks());
  call(in, out, count);

  /* Warms up while finding how many calls fill a batch. All ranks see the same times. It takes
   * two full batches, since one may only have been stalled. */
  long calls = 1;
  double spent;
  while ((spent = batch(in, out, count, calls)) < batch_seconds / 2 ||
         (spent = fmin(spent, batch(in, out, count, calls))) < batch_seconds / 2)
    calls *= 2;
  calls = ceil(calls * batch_seconds / spent);

  /* New inputs, so that only a timed call can leave the right result. */
  fill(in, count * input_blocks());
  double times[BATCHES], trips[BATCHES + 1] = {round_trip()};
  for (int i = 0; i < BATCHES; i++) {
    times[i] = batch(in, out, count, calls) / calls;
    trips[i + 1] = round_trip();
  }
  if (computes) check(out, count);
  for (int i = 0; i < BATCHES && rank == 0; i++)
    printf("batch %.4f %.4f %.4f\n", times[i] * 1e6, trips[i] * 1e6, trips[i + 1] * 1e6);
  qsort(times, BATCHES, sizeof *times, rising);
  return times[BATCHES / 2];
}

static int index_of(const char* word, const char* const* words, int count) {
  for (int i = 0; i < count; i++)
    if (!strcmp(word, words[i])) return i;
  die(word, "unknown");
}

int main(int argc, char** argv) {
  enum { FIRST_SIZE = 6 };
  if (argc <= FIRST_SIZE)
    die("usage", "RANKS COLLECTIVE TYPE unchanged|rewritten malloc|ncclMemAlloc BYTES...");
  ranks = atoi(argv[1]);
  if (getenv("COMPARE_BATCH_SECONDS")) batch_seconds = atof(getenv("COMPARE_BATCH_SECONDS"));
  collective = index_of(argv[2], collectives, KINDS);
  type = index_of(argv[3], types, TYPES);
  if (type != FLOAT32 && ranks > 8) die(types[type], "sums are exact for at most 8 ranks");
  rewritten = !strcmp(argv[4], "rewritten");
  library_memory = !strcmp(argv[5], "ncclMemAlloc");
  size_t room = ranks * sizeof(float);
  for (int i = FIRST_SIZE; i < argc; i++)
    if (strtoull(argv[i], NULL, 10) > room) room = strtoull(argv[i], NULL, 10);
  size_t offset = getenv("COMPARE_OFFSET") ? atoi(getenv("COMPARE_OFFSET")) : 0;
  room = (offset + room + 4095) / 4096 * 4096;

  start();
  char *in = allocate(room), *out = allocate(room);
  if (!in || !out) die("buffers", "out of memory");
  for (int i = FIRST_SIZE; i < argc; i++) {
    double seconds = measure(in + offset, out + offset, strtoull(argv[i], NULL, 10));
    if (rank == 0) printf("time %s %.4f\n", argv[i], seconds * 1e6);
    fflush(stdout);
  }
  return finish();
}
