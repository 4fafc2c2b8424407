/* A tuner plugin of the ABI version V. TUNE is "ALGORITHM PROTOCOL COST CHANNELS": the entry to
 * rewrite for calls of at least 1 KiB. It aborts if the host breaks one of NCCL's rules. */

#include <assert.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define IS(mode) (!strcmp(getenv("TUNE"), mode))
#define SAY(level, ...) logger(level, 64, __FILE__, __LINE__, __VA_ARGS__)
enum { WARN = 2, INFO = 3, SYSTEM_ERROR = 2, TREE = 0, RING = 1, NVLS = 4, SIMPLE = 2 };

typedef void (*logger_t)(int, unsigned long, const char *, int, const char *, ...);
static logger_t logger;
static int context_mark, starts;

#if V >= 5
struct domains {
  int count, fewest, most;
};
struct constants {
  double base[7][3], links[3][7][3], rates[5][4][3];
};
static int init(void **context, uint64_t id, size_t ranks, size_t hosts, logger_t log,
                struct domains *domains, struct constants *constants) {
  assert(domains->count == (int)hosts && domains->most * hosts >= ranks);
  memset(constants, 1, sizeof *constants);
#else
static int init(size_t ranks, size_t hosts, logger_t log, void **context) {
#endif
  logger = log;
  *context = &context_mark;
  SAY(INFO, "tuning %zu ranks on %zu host", ranks, hosts);
  return IS("init fails") ? SAY(WARN, "no table for this cluster"), SYSTEM_ERROR : 0;
}

static int ask(void *context, int function, size_t bytes, int calls, float **table, int algorithms,
               int protocols,
#if V >= 4
               int is_registered,
#endif
               int *channels) {
  float(*costs)[3] = (float(*)[3])table;
  assert(context == &context_mark && calls == 1 && algorithms == 7 && protocols == 3);
  assert(costs[RING][SIMPLE] > 0 || getenv("NCCL_ALGO"));
  assert(costs[NVLS][SIMPLE] == -1);
  SAY(INFO, "asked about function %d, %zu bytes", function, bytes);
  if (IS("asking fails")) return SYSTEM_ERROR;
  if (IS("at odds")) {
    /* The first process to make the file has another opinion than the rest. */
    static int opinion;
    if (!starts++) opinion = fopen("first", "wx") ? 0 : SIMPLE;
    costs[RING][opinion] = 0;
  }
  int algorithm, protocol, count;
  float cost;
  if (bytes >= 1024 && sscanf(getenv("TUNE"), "%d %d %f %d", &algorithm, &protocol, &cost, &count) == 4)
    costs[algorithm][protocol] = cost, *channels = count;
  return 0;
}

static int finalize(void *context) {
  assert(context == &context_mark);
  SAY(INFO, "tuner finalized");
  return 0;
}

#define JOIN(a, b) a##b
#define SYMBOL(version) JOIN(ncclTunerPlugin_v, version)
const void *SYMBOL(V)[5] = {"Test", init, ask, finalize};
