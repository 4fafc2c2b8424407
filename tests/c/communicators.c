/* Making, reshaping, pausing and ending communicators. */
#include <ferrule.h>
#include <nccl_properties.h>
#include <pthread.h>
#include <sys/mman.h>
#include <unistd.h>

#include "model.h"

static void verify_and_destroy(ncclComm_t comm, int rank, int ranks) {
  verify_member(comm, rank, ranks);
  OK(ncclCommDestroy(comm));
}

/* Sees which of the parent's ranks make up `comm`, and in what order. */
static void verify_order(ncclComm_t comm, int old_rank, const int* order, int ranks) {
  int gathered[MAX_RANKS];
  OK(ncclAllGather(&old_rank, gathered, 1, ncclInt32, comm, NULL));
  for (int i = 0; i < ranks; i++) {
    EQUAL(gathered[i], order[i]);
    if (order[i] == old_rank) verify_member(comm, i, ranks);
  }
  OK(ncclCommDestroy(comm));
}

CASE(a_host_rank_describes_itself, .ranks = 3) {
  int device, is_host;
  ncclResult_t state = ncclInternalError;
  OK(ncclCommCuDevice(comm, &device));
  EQUAL(device, -1);
  OK(ferruleCommIsHost(comm, &is_host));
  EQUAL(is_host, 1);
  OK(ncclCommGetAsyncError(comm, &state));
  EQUAL(state, ncclSuccess);

  ncclComm_t other = join(NULL);
  ncclCommProperties_t own = NCCL_COMM_PROPERTIES_INITIALIZER, others = own;
  own.deviceApiSupport = own.multimemSupport = own.hostRmaSupport = own.cftCountedSupport = true;
  OK(ncclCommQueryProperties(comm, &own));
  OK(ncclCommQueryProperties(other, &others));
  CHECK(own.rank == rank && own.nRanks == ranks && own.cudaDev == -1);
  CHECK(!own.deviceApiSupport && !own.multimemSupport && !own.hostRmaSupport &&
        !own.cftCountedSupport);
  uint64_t first_hash;
  OK(ncclBroadcast(&own.commHash, &first_hash, 1, ncclUint64, 0, comm, NULL));
  CHECK(own.commHash == first_hash && own.commHash != others.commHash);
  OK(ncclCommDestroy(other));
}

CASE(init_all_keeps_the_numbers_in_its_device_list, .ranks = 1, .bare = true) {
  ncclComm_t comms[3];
  int devices[] = {5, 0, 5}, number;
  OK(ncclCommInitAll(comms, 3, devices));
  for (int i = 0; i < 3; i++) {
    OK(ncclCommCuDevice(comms[i], &number));
    EQUAL(number, devices[i]);
    OK(ncclCommUserRank(comms[i], &number));
    EQUAL(number, i);
  }
  FOR_EACH(each, comms) OK(ncclCommDestroy(*each));
}

/* A copy of the first `size` bytes of `data`, up against a page that may not be touched. */
static void* at_the_edge(const void* data, size_t size) {
  size_t page = sysconf(_SC_PAGESIZE);
  char* pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(pages != MAP_FAILED && !mprotect(pages + page, page, PROT_NONE));
  return memcpy(pages + page - size, data, size);
}

CASE(configs_of_every_older_size_and_a_larger_one, .ranks = 2, .bare = true) {
  struct {
    ncclConfig_t known;
    int future[8];
  } config = {NCCL_CONFIG_INITIALIZER, {1, 2, 3}};
  const struct {
    size_t size;
    unsigned version;
  } releases[] = {{24, 21403}, {40, 21701}, {48, 21805}, {72, 22703},
                  {80, 22809}, {88, 22902}, {96, 23004}, {sizeof config, 24000}};
  FOR_EACH(release, releases) {
    config.known.size = release->size, config.known.version = release->version;
    verify_and_destroy(join(at_the_edge(&config, release->size)), rank, ranks);
  }
}

CASE(properties_of_an_older_size_are_not_overrun, .ranks = 1) {
  ncclCommProperties_t whole = NCCL_COMM_PROPERTIES_INITIALIZER;
  whole.size = 40, whole.version = 22902;
  int* old = at_the_edge(&whole, whole.size);
  OK(ncclCommQueryProperties(comm, (ncclCommProperties_t*)old));
  EQUAL(old[offsetof(ncclCommProperties_t, nRanks) / sizeof(int)], 1);
}

CASE(hints_and_differing_limits_are_accepted, .ranks = 3, .bare = true) {
  setenv("NCCL_BUFFSIZE", rank ? "65536" : "1048576", 1);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.minCTAs = 1 + rank, config.maxCTAs = 2 + rank, config.netName = "socket";
  config.commName = "gradients", config.cgaClusterSize = 4, config.splitShare = 1;
  config.trafficClass = 3, config.collnetEnable = 1, config.nvlsCTAs = 8;
  config.CTAPolicy = NCCL_CTA_POLICY_ZERO, config.nvlsHostMode = ncclNvlsHostModeDisable;
  comm = join(&config);
  verify(comm, CALL(ALL_REDUCE, 3000001));
  verify_and_destroy(comm, rank, ranks);
}

CASE(scalable_init_takes_several_ids, .ranks = 4, .bare = true, .each_transport = true) {
  ncclUniqueId ids[] = {fresh_id(), fresh_id(), fresh_id()};
  OK(ncclCommInitRankScalable(&comm, ranks, rank, COUNT_OF(ids), ids, NULL));
  verify_and_destroy(comm, rank, ranks);
}

static ncclConfig_t* non_blocking(void) {
  static ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  return &config;
}

CASE(non_blocking_calls_return_before_the_peer_arrives, .ranks = 2, .bare = true,
     .each_transport = true) {
  ncclUniqueId id = fresh_id();
  ncclResult_t result;
  if (rank == 0) {
    EQUAL(result = ncclCommInitRankConfig(&comm, 2, id, 0, non_blocking()), ncclInProgress);
    OK(ncclCommGetAsyncError(comm, &result));
    EQUAL(result, ncclInProgress);
  }
  barrier();
  if (rank == 1) result = ncclCommInitRankConfig(&comm, 2, id, 1, non_blocking());
  OK(settle(comm, result));

  struct trial* trial = prepare(comm, CALL(ALL_REDUCE, 500001));
  if (rank == 0) EQUAL(result = issue(trial), ncclInProgress);
  barrier();
  if (rank == 1) result = issue(trial);
  OK(settle(comm, result));
  conclude(trial);

  /* As PyTorch does it: the parent is polled until the child appears. */
  ncclComm_t child = NULL;
  OK(settle(comm, ncclCommSplit(comm, 0, -rank, &child, NULL)));
  OK(settle(child, ncclInProgress));
  verify_and_destroy(child, 1 - rank, 2);
  OK(settle(comm, ncclCommFinalize(comm)));
  OK(ncclCommDestroy(comm));
}

CASE(a_non_blocking_init_can_be_aborted, .ranks = 1, .bare = true) {
  EQUAL(ncclCommInitRankConfig(&comm, 2, fresh_id(), 0, non_blocking()), ncclInProgress);
  OK(ncclCommAbort(comm));
}

CASE(a_failed_non_blocking_init_shows_when_polled, .ranks = 2, .bare = true) {
  ncclResult_t result =
      ncclCommInitRankConfig(&comm, 2 + 69 * rank, fresh_id(), rank, non_blocking());
  EQUAL(settle(comm, result), ncclInvalidUsage);
  CHECK(strstr(ncclGetLastError(comm), "71"));
  barrier();
  OK(ncclCommAbort(comm));
}

CASE(only_destroy_follows_finalize, .ranks = 3, .each_transport = true) {
  verify_member(comm, rank, ranks);
  OK(ncclCommFinalize(comm));
  BAD_USAGE(ncclAllReduce(&rank, &rank, 1, ncclInt32, ncclSum, comm, NULL), "finalize");
}

CASE(a_sender_may_leave_before_its_data_is_received, .ranks = 2, .each_transport = true,
     .ends_comm = true) {
  verify(comm, CALL(BCAST, 9));
  if (rank == 1) usleep(200000);
  verify(comm, CALL(BCAST, 9, .salt = 1));
  OK(ncclCommDestroy(comm));
}

CASE(split_orders_by_key_then_by_rank, .ranks = 6, .each_transport = true) {
  const int colors[] = {7, 0, 7, NCCL_SPLIT_NOCOLOR, 7, 0}, keys[] = {3, 0, -2, 0, 3, 0};
  ncclComm_t part = comm;
  OK(ncclCommSplit(comm, colors[rank], keys[rank], &part, NULL));
  if (colors[rank] == NCCL_SPLIT_NOCOLOR) CHECK(part == NULL);
  else if (colors[rank] == 7) verify_order(part, rank, (int[]){2, 0, 4}, 3);
  else verify_order(part, rank, (int[]){1, 5}, 2);
  verify_member(comm, rank, ranks);
}

CASE(a_split_outlives_its_parent_and_splits_again, .ranks = 4, .ends_comm = true) {
  ncclComm_t half, alone;
  OK(ncclCommSplit(comm, rank / 2, 0, &half, NULL));
  OK(ncclCommDestroy(comm));
  OK(ncclCommSplit(half, rank, 0, &alone, NULL));
  verify_and_destroy(half, rank % 2, 2);
  verify_and_destroy(alone, 0, 1);
}

CASE(one_thread_splits_all_its_ranks_in_a_group, .ranks = 1, .bare = true) {
  ncclComm_t whole[4], halves[4];
  OK(ncclCommInitAll(whole, 4, NULL));
  OK(ncclGroupStart());
  for (int i = 0; i < 4; i++) OK(ncclCommSplit(whole[i], i % 2, 0, &halves[i], NULL));
  OK(ncclGroupEnd());
  driven = (struct driven){2, {halves[1], halves[3]}};
  verify_driven(CALL(ALL_GATHER, 1001));
  driven.count = 0;
  for (int i = 0; i < 4; i++) OK(ncclCommDestroy(whole[i])), OK(ncclCommDestroy(halves[i]));
}

CASE(shrink_needs_no_call_from_those_left_out, .ranks = 5, .each_transport = true) {
  ncclComm_t rest;
  if (rank != 0 && rank != 3) {
    OK(ncclCommShrink(comm, (int[]){3, 0}, 2, &rest, NULL, NCCL_SHRINK_DEFAULT));
    verify_order(rest, rank, (int[]){1, 2, 4}, 3);
  }
  verify_member(comm, rank, ranks);
}

CASE(the_living_shrink_round_a_dead_rank, .ranks = 4, .each_transport = true, .ends_comm = true) {
  verify_member(comm, rank, ranks);
  barrier();
  if (rank == 0) _exit(0);
  int value = 0;
  REFUSED(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL), ncclRemoteError,
          "rank 0");
  ncclComm_t rest;
  OK(ncclCommShrink(comm, (int[]){0}, 1, &rest, NULL, NCCL_SHRINK_ABORT));
  verify_order(rest, rank, (int[]){1, 2, 3}, 3);
  OK(ncclCommAbort(comm));
}

CASE(grow_keeps_old_ranks_and_adds_new_ones, .ranks = 4, .each_transport = true) {
  ncclComm_t pair, grown;
  ncclUniqueId id = {0};
  OK(ncclCommSplit(comm, rank < 2 ? 0 : NCCL_SPLIT_NOCOLOR, 0, &pair, NULL));
  if (rank == 0) OK(ncclCommGetUniqueId(pair, &id));
  id = share_id(id);
  /* The others are at the new id's root before this process knows anything of it. */
  if (rank == 1) usleep(100000);
  if (pair) OK(ncclCommGrow(pair, 4, rank == 0 ? &id : NULL, -1, &grown, NULL));
  else OK(ncclCommGrow(NULL, 4, &id, 5 - rank, &grown, NULL));
  verify_order(grown, rank, (int[]){0, 1, 3, 2}, 4);
  if (pair) verify_and_destroy(pair, rank, 2);
}

struct waiter {
  pthread_t thread;
  ncclComm_t comm;
  ncclResult_t result;
};

static void* wait_in_all_reduce(void* argument) {
  struct waiter* waiter = argument;
  int value = 0;
  waiter->result = ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, waiter->comm, NULL);
  return NULL;
}

/* Calls `stop` while another thread waits in a collective that no other rank has begun. */
static void interrupt(ncclComm_t comm, ncclResult_t (*stop)(ncclComm_t)) {
  struct waiter waiter = {.comm = comm};
  ncclResult_t state;
  EQUAL(pthread_create(&waiter.thread, NULL, wait_in_all_reduce, &waiter), 0);
  usleep(200000);
  OK(ncclCommGetAsyncError(comm, &state));
  EQUAL(state, ncclSuccess);
  OK(stop(comm));
  EQUAL(pthread_join(waiter.thread, NULL), 0);
  CHECK(waiter.result != ncclSuccess && waiter.result != ncclInProgress);
}

CASE(abort_from_another_thread_ends_a_wait, .ranks = 3, .each_transport = true, .ends_comm = true) {
  /* Once before there are connections, and once after. */
  ncclComm_t comms[] = {comm, join(NULL)};
  verify_member(comms[1], rank, ranks);
  FOR_EACH(each, comms) {
    barrier();
    if (rank == 1) interrupt(*each, ncclCommAbort);
    barrier();
    if (rank != 1) OK(ncclCommAbort(*each));
  }
  verify_and_destroy(join(NULL), rank, ranks);
}

static ncclResult_t revoke_now(ncclComm_t comm) {
  return ncclCommRevoke(comm, NCCL_REVOKE_DEFAULT);
}

CASE(a_revoked_communicator_can_only_be_reshaped_or_ended, .ranks = 3, .each_transport = true) {
  verify_member(comm, rank, ranks);
  barrier();
  if (rank == 1) interrupt(comm, revoke_now);
  barrier();
  if (rank != 1) OK(revoke_now(comm));
  BAD_USAGE(ncclBcast(&ranks, 1, ncclInt32, 0, comm, NULL), "revoked");
  CHECK(ncclCommFinalize(comm) != ncclSuccess);
  ncclComm_t next;
  OK(ncclCommSplit(comm, 0, 0, &next, NULL));
  verify_and_destroy(next, rank, ranks);
}

static uint64_t statistic(ncclComm_t comm, ncclCommMemStat_t which) {
  uint64_t value = 12345;
  OK(ncclCommMemStats(comm, which, &value));
  return value;
}

CASE(a_suspended_communicator_takes_no_work_until_resumed, .ranks = 3, .each_transport = true) {
  for (int round = 0; round < 2; round++) {
    verify(comm, CALL(ALL_REDUCE, 100003, .salt = round));
    EQUAL(statistic(comm, ncclStatGpuMemSuspended), 0);
    EQUAL(statistic(comm, ncclStatGpuMemTotal),
          statistic(comm, ncclStatGpuMemSuspend) + statistic(comm, ncclStatGpuMemPersist));
    OK(ncclCommSuspend(comm, NCCL_SUSPEND_MEM));
    EQUAL(statistic(comm, ncclStatGpuMemSuspended), 1);
    BAD_USAGE(ncclBcast(&ranks, 1, ncclInt32, 0, comm, NULL), "suspended");
    OK(ncclCommResume(comm));
  }
  verify_member(comm, rank, ranks);
}

CASE(one_thread_registers_and_ends_all_its_ranks_in_groups, .ranks = 1, .bare = true) {
  enum { RANKS = 3, BYTES = 8192 };
  void* data[RANKS];
  ncclWindow_t windows[RANKS];
  driven.count = RANKS;
  OK(ncclCommInitAll(driven.comms, RANKS, NULL));
  OK(ncclGroupStart());
  for (int i = 0; i < RANKS; i++) {
    OK(ncclMemAlloc(&data[i], BYTES));
    OK(ncclCommWindowRegister(driven.comms[i], data[i], BYTES, &windows[i], NCCL_WIN_DEFAULT));
  }
  OK(ncclGroupEnd());
  verify_driven(CALL(ALL_REDUCE, 1001));
  for (int i = 0; i < RANKS; i++) OK(ncclCommWindowDeregister(driven.comms[i], windows[i]));

  ncclResult_t (*endings[])(ncclComm_t) = {ncclCommFinalize, ncclCommDestroy};
  FOR_EACH(end, endings) {
    OK(ncclGroupStart());
    for (int i = 0; i < RANKS; i++) OK((*end)(driven.comms[i]));
    OK(ncclGroupEnd());
  }
  driven.count = 0;
  FOR_EACH(each, data) OK(ncclMemFree(*each));
}

CASE(a_non_blocking_group_is_polled_on_each_communicator, .ranks = 3, .bare = true,
     .each_transport = true) {
  ncclComm_t comms[] = {join(non_blocking()), join(non_blocking())};
  for (int round = 0; round < 20; round++) {
    struct trial* trials[2];
    OK(ncclGroupStart());
    for (int i = 0; i < 2; i++) {
      trials[i] = prepare(comms[i], CALL((round + i) % COLLECTIVES, round * 5003 + 1));
      ncclResult_t result = issue(trials[i]);
      CHECK(result == ncclSuccess || result == ncclInProgress);
    }
    ncclResult_t result = ncclGroupEnd();
    for (int i = 0; i < 2; i++) OK(settle(comms[i], result)), conclude(trials[i]);
  }
  FOR_EACH(each, comms) OK(ncclCommDestroy(*each));
}
