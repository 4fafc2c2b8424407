/* Calls in the orders and places where a communicator's life has its corners. */
#include <pthread.h>
#include <stdint.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

CASE(a_refused_init_ends_the_others_of_its_group, .ranks = 1, .bare = true) {
  ncclUniqueId id = fresh_id();
  ncclComm_t first, second;
  OK(ncclGroupStart());
  OK(ncclCommInitRank(&first, 2, id, 0));
  BAD_ARGUMENT(ncclCommInitRank(&second, 2, id, 2), "rank 2");
  BAD_ARGUMENT(ncclGroupEnd(), "rank 2");
  OK(ncclCommAbort(first));
}

CASE(a_count_that_no_memory_holds_is_refused, .ranks = 2) {
  char byte;
  BAD_ARGUMENT(ncclAllReduce(&byte, &byte, SIZE_MAX / 2, ncclInt8, ncclSum, comm, NULL), "count");
}

enum { RING = 3, LENT = 1 << 16 };
static ncclComm_t ring[RING];
static pthread_barrier_t lined_up;

static void* mismatch_round_the_ring(void* argument) {
  static char data[RING][2][LENT + 1];
  intptr_t me = (intptr_t)argument;
  for (int extra = 0; extra < 2; extra++) {
    pthread_barrier_wait(&lined_up);
    ncclGroupStart();
    ncclSend(data[me][0], LENT, ncclInt8, (me + 1) % RING, ring[me], NULL);
    ncclRecv(data[me][1], LENT + extra, ncclInt8, (me + RING - 1) % RING, ring[me], NULL);
    EQUAL(ncclGroupEnd(), extra ? ncclInvalidUsage : ncclSuccess);
  }
  return NULL;
}

CASE(threads_that_fail_while_reading_each_other_all_return, .ranks = 1, .bare = true) {
  pthread_barrier_init(&lined_up, NULL, RING);
  for (int round = 0; round < 30; round++) {
    pthread_t threads[RING];
    OK(ncclCommInitAll(ring, RING, NULL));
    for (intptr_t i = 0; i < RING; i++)
      pthread_create(&threads[i], NULL, mismatch_round_the_ring, (void*)i);
    FOR_EACH(thread, threads) pthread_join(*thread, NULL);
    FOR_EACH(member, ring) OK(ncclCommAbort(*member));
  }
}

static ncclComm_t pair[2];

/* One all-reduce on `pair` in a group, which `end`, if given, also ends. */
static void sum_pair(ncclResult_t (*end)(ncclComm_t)) {
  int values[2] = {1, 2};
  OK(ncclGroupStart());
  for (int i = 0; i < 2; i++) {
    OK(ncclAllReduce(&values[i], &values[i], 1, ncclInt32, ncclSum, pair[i], NULL));
    if (end) OK(end(pair[i]));
  }
  OK(ncclGroupEnd());
  CHECK(values[0] == 3 && values[1] == 3);
}

CASE(calls_run_before_the_finalize_or_destroy_in_their_group, .ranks = 1, .bare = true) {
  OK(ncclCommInitAll(pair, 2, NULL));
  sum_pair(ncclCommFinalize);
  FOR_EACH(member, pair) OK(ncclCommDestroy(*member));
  OK(ncclCommInitAll(pair, 2, NULL));
  sum_pair(ncclCommDestroy);
}

static void end_at_exit(void) {
  sum_pair(ncclCommDestroy);
  BAD_USAGE(ncclGroupEnd(), "group");
  _exit(42);
}

CASE(groups_and_messages_work_in_exit_handlers, .ranks = 1, .bare = true) {
  pid_t child = fork();
  if (child == 0) {
    OK(ncclCommInitAll(pair, 2, NULL));
    sum_pair(NULL);
    BAD_ARGUMENT(ncclGetVersion(NULL), "version");
    atexit(end_at_exit);
    exit(0);
  }
  int status;
  EQUAL(waitpid(child, &status, 0), child);
  CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 42);
}

CASE(allocations_leave_descriptors_for_the_rest, .ranks = 1, .bare = true) {
  CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){256, 256}));
  void* buffers[400];
  FOR_EACH(buffer, buffers) OK(ncclMemAlloc(buffer, LENT));
  OK(ncclCommInitAll(pair, 2, NULL));
  sum_pair(ncclCommDestroy);
  FOR_EACH(buffer, buffers) OK(ncclMemFree(*buffer));
}

CASE(a_child_keeps_memory_that_its_parent_frees, .ranks = 1, .bare = true) {
  char *buffer, byte;
  int freed[2], status;
  OK(ncclMemAlloc((void**)&buffer, LENT));
  memset(buffer, 7, LENT);
  CHECK(!pipe(freed));
  pid_t child = fork();
  if (child == 0) _exit(read(freed[0], &byte, 1) == 1 ? buffer[LENT - 1] : 1);
  OK(ncclMemFree(buffer));
  EQUAL(write(freed[1], "", 1), 1);
  EQUAL(waitpid(child, &status, 0), child);
  CHECK(WIFEXITED(status) && WEXITSTATUS(status) == 7);
}

CASE(a_split_blocks_as_its_parent_does, .ranks = 2) {
  ncclConfig_t blocking = NCCL_CONFIG_INITIALIZER, background = NCCL_CONFIG_INITIALIZER;
  background.blocking = 0;
  ncclComm_t child, grandchild;
  OK(ncclCommSplit(comm, 0, rank, &child, &background));
  OK(ncclCommCount(child, &ranks));

  /* Rank 1 calls only once rank 0's call has returned. */
  if (rank == 1) barrier();
  ncclResult_t started = ncclCommSplit(child, 0, rank, &grandchild, &blocking);
  if (rank == 0) barrier();
  OK(settle(child, started));
  OK(ncclCommCount(grandchild, &ranks));
  OK(ncclCommDestroy(grandchild));
  OK(ncclCommDestroy(child));
}

CASE(a_split_names_the_rank_whose_process_has_ended, .ranks = 3, .ends_comm = true) {
  if (rank == 2) _exit(0);
  ncclComm_t child;
  REFUSED(ncclCommSplit(comm, 0, rank, &child, NULL), ncclRemoteError, rank ? "" : "rank 2");
  OK(ncclCommAbort(comm));
}

CASE(ranks_that_give_a_call_different_configs_are_told, .ranks = 4, .ends_comm = true) {
  static float data[1 << 14];
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  config.algSelection = rank % 2 ? "Tree" : "Ring";
  BAD_USAGE(ncclAllReduceConfig(data, data, COUNT_OF(data), ncclFloat, ncclSum, comm, NULL, &config),
            "different configs");
  barrier();
  OK(ncclCommAbort(comm));
}
