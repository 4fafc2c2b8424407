/* Cases that use the C API as a program would. harness.c starts the ranks; a case's body runs on
 * each of them, and the first failed check ends them all. */
#ifndef HARNESS_H
#define HARNESS_H

#include <nccl.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_RANKS = 8 };

#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
#define FOR_EACH(item, array) \
  for (__typeof__(&(array)[0]) item = (array); item < (array) + COUNT_OF(array); item++)

struct test_case {
  const char* name;
  void (*body)(int rank, int ranks, ncclComm_t comm);
  int ranks;            /* 0 where the Rust side runs the case with many numbers */
  const char* settings; /* "NAME=VALUE ..." for the environment */
  bool each_transport;  /* run over shared memory, TCP and a mix, not just the first */
  bool bare;            /* the body makes its own communicators, and `comm` is NULL */
  bool ends_comm;       /* the body destroys or aborts `comm` */
  bool slow;
  struct test_case* next;
};

void enrol(struct test_case* test);

/* CASE(name, .ranks = 2, ...) { body }, in which `rank`, `ranks` and `comm` are in scope. */
#define CASE(title, ...)                                                         \
  static void title(int, int, ncclComm_t);                                       \
  __attribute__((constructor)) static void enrol_##title(void) {                 \
    static struct test_case test = {.name = #title, .body = title, __VA_ARGS__}; \
    enrol(&test);                                                                \
  }                                                                              \
  static void title(int rank, int ranks, ncclComm_t comm)

/* The ranks of the calling thread: `comm` alone, unless one thread drives them all. */
extern _Thread_local struct driven {
  int count;
  ncclComm_t comms[MAX_RANKS];
} driven;

/* Waits for all ranks, without the library. */
void barrier(void);
/* Rank 0's `id`, on every rank. */
ncclUniqueId share_id(ncclUniqueId id);
/* A new id from rank 0, on every rank. */
ncclUniqueId fresh_id(void);
/* A new communicator of all ranks. */
ncclComm_t join(ncclConfig_t* config);
/* Polls while `result` is ncclInProgress, and returns the outcome. */
ncclResult_t settle(ncclComm_t comm, ncclResult_t result);

__attribute__((noreturn, format(printf, 3, 4))) void fail(const char* file, int line,
                                                          const char* format, ...);
void expect(const char* file, int line, const char* call, ncclResult_t got, ncclResult_t wanted,
            const char* words);

#define FAIL(...) fail(__FILE__, __LINE__, __VA_ARGS__)
#define CHECK(condition) ((condition) ? (void)0 : FAIL("%s is false", #condition))
#define EQUAL(got, wanted)                                                  \
  do {                                                                      \
    long long got_ = (got), wanted_ = (wanted);                             \
    if (got_ != wanted_) FAIL("%s is %lld, not %lld", #got, got_, wanted_); \
  } while (0)
#define OK(call) expect(__FILE__, __LINE__, #call, call, ncclSuccess, NULL)
/* The call returns `code`, and ncclGetLastError holds `words`, in any case. */
#define REFUSED(call, code, words) expect(__FILE__, __LINE__, #call, call, code, words)
#define BAD_ARGUMENT(call, words) \
  expect(__FILE__, __LINE__, #call, call, ncclInvalidArgument, words)
#define BAD_USAGE(call, words) expect(__FILE__, __LINE__, #call, call, ncclInvalidUsage, words)

#endif
