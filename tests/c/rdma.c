/* Cases for the virtual machine with Soft-RoCE, which crates/net-ib/tests runs. Even ranks use the
 * adapters in $EVEN_HCA, and odd ones those in $ODD_HCA, so that traffic crosses a link. */
#include <poll.h>

#include "model.h"

static ncclComm_t join_by_parity(int rank) {
  const char* adapters = getenv(rank % 2 ? "ODD_HCA" : "EVEN_HCA");
  if (adapters) setenv("NCCL_IB_HCA", adapters, 1);
  return join(NULL);
}

CASE(every_collective_between_two_kinds_of_adapter, .bare = true) {
  static const size_t counts[] = {1, 4099, 70001};
  comm = join_by_parity(rank);
  for (enum collective kind = 0; kind < COLLECTIVES; kind++)
    FOR_EACH(count, counts) verify(comm, CALL(kind, *count, .root = ranks - 1, .input_offset = 4));
  OK(ncclCommDestroy(comm));
}

/* The receiver's acknowledgements need receives that its peer has no other reason to post, and
 * the last of them go to a rank that has left. */
CASE(a_rank_that_only_sends_holds_nobody_up, .bare = true) {
  comm = join_by_parity(rank);
  for (int round = 0; round < 24; round++) {
    int value = rank ? -1 : round;
    if (rank == 0) OK(ncclSend(&value, 1, ncclInt, 1, comm, NULL));
    else OK(ncclRecv(&value, 1, ncclInt, 0, comm, NULL));
    EQUAL(value, round);
    if (round == 3) barrier();
  }
  OK(ncclCommDestroy(comm));
}

/* All-reduces, each checked, until one fails or some have followed the shell command in $FAULT. */
static ncclResult_t all_reduce_through_a_fault(int rank, ncclComm_t comm) {
  FILE* fault = NULL;
  ncclResult_t result = ncclSuccess;
  int rounds_after = 0;
  for (int round = 0; result == ncclSuccess && rounds_after < 3; round++) {
    if (round == 2 && rank == 0) CHECK(fault = popen("eval \"$FAULT\" && echo done", "r"));
    struct trial* trial = prepare(comm, CALL(ALL_REDUCE, 100003, .salt = round));
    if ((result = issue(trial)) != ncclSuccess) break;
    conclude(trial);
    struct pollfd ended = {.fd = fault ? fileno(fault) : -1, .events = POLLIN};
    rounds_after += poll(&ended, 1, 0);
    result = ncclBroadcast(&rounds_after, &rounds_after, 1, ncclInt, 0, comm, NULL);
  }
  if (fault) CHECK(fgetc(fault) == 'd' && pclose(fault) == 0);
  return result;
}

CASE(a_fault_fails_every_rank, .bare = true) {
  comm = join_by_parity(rank);
  ncclResult_t result = all_reduce_through_a_fault(rank, comm);
  if (result != ncclRemoteError && result != ncclSystemError) FAIL("the result is %d", result);
  CHECK(strstr(ncclGetLastError(comm), "rxe"));
  barrier();
  OK(ncclCommAbort(comm));
}

CASE(collectives_outlive_a_fault, .bare = true) {
  comm = join_by_parity(rank);
  OK(all_reduce_through_a_fault(rank, comm));
  OK(ncclCommDestroy(comm));
}
