/* How far apart the cores of ranks 0 and 1 are, which a hypervisor may change at any moment. */
#include <fcntl.h>
#include <math.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "library.h"

enum { TRIES = 4, TRIPS = 16, SPINS = 10000 };

/* Counts its own moves, at the start of the file that COMPARE_LINE_FILE names. */
static atomic_ulong* line;
static unsigned long moves;

static void map_line(const char* path) {
  line = mmap(NULL, sizeof *line, PROT_READ | PROT_WRITE, MAP_SHARED, open(path, O_RDWR), 0);
  if (line == MAP_FAILED) die(path, "cannot map it");
}

static void move_line(void) {
  if (moves++ % 2 == (unsigned)rank) return atomic_store_explicit(line, moves, memory_order_release);
  for (int spins = 0; atomic_load_explicit(line, memory_order_acquire) < moves; spins++)
    if (spins > SPINS) sched_yield();
}

double round_trip(void) {
  const char* path = getenv("COMPARE_LINE_FILE");
  if (!path || rank > 1) return 0;
  if (!line) map_line(path);
  double least = INFINITY;
  for (int try = 0; try < TRIES; try++) {
    double begin = now();
    for (int move = 0; move < 2 * TRIPS; move++) move_line();
    least = fmin(least, (now() - begin) / TRIPS);
  }
  return least;
}
