/* When ranks disagree, stall or stop in mid-call, the others get an error: never a wrong result, a
 * crash or an endless wait. */
#include <pthread.h>
#include <unistd.h>

#include "model.h"

static float in[1 << 20], out[1 << 20];

/* The rank that sees the difference names it, and so does the one that hears of it. */
static void is_a_mismatch(ncclComm_t comm, ncclResult_t result, const char* words) {
  if (result != ncclInvalidUsage && result != ncclRemoteError) FAIL("the result is %d", result);
  if (!strstr(ncclGetLastError(comm), words))
    FAIL("no \"%s\" in: %s", words, ncclGetLastError(comm));
  barrier();
  OK(ncclCommAbort(comm));
}

CASE(ranks_that_make_different_calls_are_told_so, .ranks = 2, .bare = true,
     .each_transport = true) {
  const size_t others[] = {11, COUNT_OF(in) - 1};
  FOR_EACH(other, others) {
    comm = join(NULL);
    size_t count = rank ? *other : 10;
    is_a_mismatch(comm, ncclAllReduce(in, out, count, ncclFloat, ncclSum, comm, NULL),
                  "10 x float32");
  }
  comm = join(NULL);
  is_a_mismatch(comm, ncclAllReduce(in, out, 9, rank ? ncclInt : ncclFloat, ncclSum, comm, NULL),
                "int32");
  comm = join(NULL);
  is_a_mismatch(comm, ncclAllReduce(in, out, 9, ncclFloat, rank ? ncclMax : ncclSum, comm, NULL),
                "max");
  comm = join(NULL);
  is_a_mismatch(comm, (rank ? ncclAllGather : ncclAlltoAll)(in, out, 9, ncclFloat, comm, NULL),
                "AllGather");
}

CASE(a_receive_of_another_size_is_told_so, .ranks = 2, .each_transport = true, .ends_comm = true) {
  if (rank == 1) return is_a_mismatch(comm, ncclRecv(out, 9, ncclFloat, 0, comm, NULL), "40 bytes");
  ncclSend(in, 10, ncclFloat, 1, comm, NULL);
  barrier();
  OK(ncclCommAbort(comm));
}

CASE(init_gives_up_on_a_rank_that_never_comes, .ranks = 1, .bare = true,
     .settings = "NCCL_TIMEOUT=1") {
  REFUSED(ncclCommInitRank(&comm, 2, fresh_id(), 0), ncclTimeout, "rank 1");
}

CASE(a_call_to_a_rank_that_has_left_fails, .ranks = 2, .each_transport = true, .ends_comm = true) {
  verify_member(comm, rank, ranks);
  if (rank == 0)
    REFUSED(ncclAllReduce(in, out, 9, ncclFloat, ncclSum, comm, NULL), ncclRemoteError, "rank 1");
  OK(ncclCommDestroy(comm));
}

struct stream_of_calls {
  ncclComm_t comm;
  int* data;
  int ranks;
};

enum { COUNT = 1 << 20 };

static void* all_reduce_until_it_fails(void* argument) {
  struct stream_of_calls* s = argument;
  for (int round = 0;; round++) {
    for (int i = 0; i < COUNT; i++) s->data[i] = round;
    if (ncclAllReduce(s->data, s->data, COUNT, ncclInt32, ncclSum, s->comm, NULL)) break;
    for (int i = 0; i < COUNT; i++) EQUAL(s->data[i], round * s->ranks);
  }
  /* The buffer is ours again; a peer that went on using it would get a wrong sum. */
  memset(s->data, 0x55, COUNT * sizeof(int));
  return NULL;
}

CASE(an_abort_in_mid_transfer_leaves_no_wrong_result, .ranks = 3, .bare = true,
     .each_transport = true) {
  for (int round = 0; round < 12; round++) {
    struct stream_of_calls calls = {join(NULL), NULL, ranks};
    bool mapped = round % 2, aborts = round % ranks == rank;
    if (mapped) OK(ncclMemAlloc((void**)&calls.data, COUNT * sizeof(int)));
    else calls.data = malloc(COUNT * sizeof(int));
    barrier();
    pthread_t thread;
    EQUAL(pthread_create(&thread, NULL, all_reduce_until_it_fails, &calls), 0);
    if (aborts) usleep(round * 5003), OK(ncclCommAbort(calls.comm));
    EQUAL(pthread_join(thread, NULL), 0);
    if (!aborts) OK(ncclCommAbort(calls.comm));
    if (mapped) OK(ncclMemFree(calls.data));
    else free(calls.data);
  }
}
