/* What the timing loop asks of a library. Each other file here but loop.c and placement.c
 * is one such library. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#ifdef __cplusplus
extern "C" {
#endif

enum collective { ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE, ALL_TO_ALL, KINDS };
enum type { FLOAT32, FLOAT16, BFLOAT16, TYPES };

/* From the loop. */
extern int rank, ranks;
extern enum collective collective;
extern enum type type;
extern bool library_memory;
void die(const char* what, const char* why) __attribute__((noreturn));
/* Returns in each rank's process, with `rank` set; the parent waits for them, as mpirun does. */
void fork_ranks(void);
/* Binds to allowed core number `rank` mod their count: before the library starts, as launchers do.
 */
void pin(void);
int input_blocks(void);
int output_blocks(void);
double now(void); /* in seconds */

/* From placement.c: the seconds that a cache line takes from rank 0 to rank 1 and back, or 0 if
 * they have none in common. */
double round_trip(void);

/* From the library. */
extern const bool computes; /* whether `call` leaves a result to check */
void start(void);
int finish(void);
void* allocate(size_t bytes);
double largest(double value);
/* Sum, root 0, out of place; but a broadcast is in place on the root, the only form that MPI has.
 */
void call(void* in, void* out, size_t count);

#ifdef __cplusplus
}
#endif
