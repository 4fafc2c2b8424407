/* Mistakes get NCCL's result code and a message that names the cause, and spoil nothing. */
#include <nccl_properties.h>

#include "model.h"

static float in[64], out[64];

CASE(null_pointers_are_named, .ranks = 2) {
  ncclComm_t made;
  ncclUniqueId id = fresh_id();
  ncclRedOp_t op;
  BAD_ARGUMENT(ncclGetVersion(NULL), "version");
  BAD_ARGUMENT(ncclGetUniqueId(NULL), "uniqueId");
  BAD_ARGUMENT(ncclCommInitRank(NULL, 2, id, rank), "comm");
  BAD_ARGUMENT(ncclCommInitRankConfig(NULL, 2, id, rank, NULL), "comm");
  BAD_ARGUMENT(ncclCommInitRankScalable(&made, 2, rank, 1, NULL, NULL), "commIds");
  BAD_ARGUMENT(ncclCommInitAll(NULL, 2, NULL), "comm");
  BAD_ARGUMENT(ncclCommCount(comm, NULL), "count");
  BAD_ARGUMENT(ncclCommUserRank(comm, NULL), "rank");
  BAD_ARGUMENT(ncclCommCuDevice(comm, NULL), "device");
  BAD_ARGUMENT(ncclCommGetAsyncError(comm, NULL), "asyncError");
  BAD_ARGUMENT(ncclCommSplit(comm, 0, 0, NULL, NULL), "newcomm");
  BAD_ARGUMENT(ncclCommShrink(comm, NULL, 1, &made, NULL, 0), "excludeRanksList");
  BAD_ARGUMENT(ncclCommGetUniqueId(comm, NULL), "uniqueId");
  BAD_ARGUMENT(ncclCommGrow(comm, 3, NULL, -1, NULL, NULL), "newcomm");
  BAD_ARGUMENT(ncclCommRegister(comm, in, sizeof in, NULL), "handle");
  BAD_ARGUMENT(ncclCommWindowRegister(comm, in, sizeof in, NULL, 0), "win");
  BAD_ARGUMENT(ncclCommMemStats(comm, ncclStatGpuMemTotal, NULL), "value");
  BAD_ARGUMENT(ncclCommQueryProperties(comm, NULL), "props");
  BAD_ARGUMENT(ncclMemAlloc(NULL, 8), "ptr");
  BAD_ARGUMENT(ncclRedOpCreatePreMulSum(NULL, in, ncclFloat, ncclScalarDevice, comm), "op");
  BAD_ARGUMENT(ncclRedOpCreatePreMulSum(&op, NULL, ncclFloat, ncclScalarDevice, comm), "scalar");
  verify_member(comm, rank, ranks);
}

CASE(a_null_buffer_is_named_unless_the_count_is_zero, .ranks = 2) {
  BAD_ARGUMENT(ncclAllReduce(NULL, out, 4, ncclFloat, ncclSum, comm, NULL), "sendbuff");
  BAD_ARGUMENT(ncclAllReduce(in, NULL, 4, ncclFloat, ncclSum, comm, NULL), "recvbuff");
  BAD_ARGUMENT(ncclBroadcast(NULL, out, 4, ncclFloat, rank, comm, NULL), "sendbuff");
  BAD_ARGUMENT(ncclReduce(in, NULL, 4, ncclFloat, ncclSum, rank, comm, NULL), "recvbuff");
  BAD_ARGUMENT(ncclScatter(NULL, out, 4, ncclFloat, rank, comm, NULL), "sendbuff");
  BAD_ARGUMENT(ncclGather(in, NULL, 4, ncclFloat, rank, comm, NULL), "recvbuff");
  BAD_ARGUMENT(ncclSend(NULL, 4, ncclFloat, 1 - rank, comm, NULL), "sendbuff");
  BAD_ARGUMENT(ncclRecv(NULL, 4, ncclFloat, 1 - rank, comm, NULL), "recvbuff");
  OK(ncclAllReduce(NULL, NULL, 0, ncclFloat, ncclSum, comm, NULL));
  /* An empty collective is not counted, so it needs no partner. */
  if (rank == 0) OK(ncclAllGather(NULL, NULL, 0, ncclFloat, comm, NULL));
  verify_member(comm, rank, ranks);
}

static void is_no_communicator(ncclComm_t comm, const char* words) {
  int number;
  ncclResult_t result;
  ncclComm_t made;
  BAD_ARGUMENT(ncclAllReduce(in, out, 4, ncclFloat, ncclSum, comm, NULL), words);
  BAD_ARGUMENT(ncclSend(in, 4, ncclFloat, 0, comm, NULL), words);
  BAD_ARGUMENT(ncclCommCount(comm, &number), words);
  BAD_ARGUMENT(ncclCommGetAsyncError(comm, &result), words);
  BAD_ARGUMENT(ncclCommSplit(comm, 0, 0, &made, NULL), words);
  CHECK(ncclGetLastError(comm));
}

CASE(a_null_communicator_can_only_be_destroyed_or_aborted, .ranks = 1, .bare = true) {
  is_no_communicator(NULL, "NULL");
  OK(ncclCommDestroy(NULL));
  OK(ncclCommAbort(NULL));
}

CASE(a_destroyed_communicator_stays_dead_when_others_are_made, .ranks = 2, .ends_comm = true) {
  OK(ncclCommDestroy(comm));
  ncclComm_t next = join(NULL);
  is_no_communicator(comm, "destroyed");
  BAD_ARGUMENT(ncclCommDestroy(comm), "destroyed");
  is_no_communicator((ncclComm_t)in, "comm");
  verify_member(next, rank, ranks);
  OK(ncclCommDestroy(next));
}

CASE(unknown_types_and_operators, .ranks = 2) {
  BAD_ARGUMENT(ncclAllReduce(in, out, 4, ncclNumTypes, ncclSum, comm, NULL), "type");
  BAD_ARGUMENT(ncclAllReduce(in, out, 4, ncclFloat, ncclNumOps, comm, NULL), "operator");
  BAD_ARGUMENT(ncclAllGather(in, out, 4, (ncclDataType_t)-1, comm, NULL), "type");
  BAD_ARGUMENT(ncclReduce(in, out, 4, ncclFloat, (ncclRedOp_t)-1, 0, comm, NULL), "operator");
  BAD_ARGUMENT(ncclSend(in, 4, (ncclDataType_t)256, 0, comm, NULL), "256");
  BAD_ARGUMENT(ncclReduceScatter(in, out, 4, ncclFloat, ncclMaxRedOp, comm, NULL), "operator");
  verify_member(comm, rank, ranks);
}

CASE(an_operator_serves_one_type_and_communicator_until_destroyed, .ranks = 2) {
  ncclComm_t other = join(NULL);
  ncclRedOp_t op, next, others;
  BAD_ARGUMENT(ncclRedOpCreatePreMulSum(&op, in, ncclNumTypes, ncclScalarDevice, comm), "type");
  BAD_ARGUMENT(ncclRedOpCreatePreMulSum(&op, in, ncclFloat, 2, comm), "residence");
  OK(ncclRedOpCreatePreMulSum(&op, in, ncclFloat, ncclScalarHostImmediate, comm));
  OK(ncclRedOpCreatePreMulSum(&others, in, ncclFloat, ncclScalarHostImmediate, other));
  BAD_ARGUMENT(ncclAllReduce(in, out, 4, ncclInt32, op, comm, NULL), "int32");
  BAD_ARGUMENT(ncclAllReduce(in, out, 4, ncclFloat, op, other, NULL), "operator");
  OK(ncclRedOpDestroy(op, comm));
  OK(ncclRedOpCreatePreMulSum(&next, in, ncclFloat, ncclScalarHostImmediate, comm));
  BAD_ARGUMENT(ncclAllReduce(in, out, 4, ncclFloat, op, comm, NULL), "destroyed");
  BAD_ARGUMENT(ncclRedOpDestroy(op, comm), "operator");
  BAD_ARGUMENT(ncclRedOpDestroy(ncclSum, comm), "operator");
  verify_member(comm, rank, ranks);
  OK(ncclCommDestroy(other));
}

CASE(a_count_that_overflows, .ranks = 4) {
  BAD_ARGUMENT(ncclAllReduce(in, in, SIZE_MAX / 4 + 2, ncclFloat, ncclSum, comm, NULL), "count");
  BAD_ARGUMENT(ncclAllReduce(in, in, SIZE_MAX, ncclInt8, ncclSum, comm, NULL), "count");
  BAD_ARGUMENT(ncclSend(in, SIZE_MAX / 8 + 2, ncclDouble, 0, comm, NULL), "count");
  /* These overflow only when multiplied by the number of ranks. */
  BAD_ARGUMENT(ncclAllGather(in, out, SIZE_MAX / 4 + 2, ncclInt8, comm, NULL), "count");
  BAD_ARGUMENT(ncclAlltoAll(in, out, SIZE_MAX / 4 + 2, ncclInt8, comm, NULL), "count");
  verify_member(comm, rank, ranks);
}

CASE(a_root_or_peer_out_of_range, .ranks = 2) {
  const int outside[] = {-1, 2, INT_MAX, INT_MIN};
  FOR_EACH(bad, outside) {
    BAD_ARGUMENT(ncclBroadcast(in, out, 4, ncclFloat, *bad, comm, NULL), "root");
    BAD_ARGUMENT(ncclSend(in, 4, ncclFloat, *bad, comm, NULL), "peer");
    BAD_ARGUMENT(ncclReduce(in, out, 4, ncclFloat, ncclSum, *bad, comm, NULL), "root");
    BAD_ARGUMENT(ncclRecv(out, 4, ncclFloat, *bad, comm, NULL), "peer");
    BAD_ARGUMENT(ncclGather(in, out, 4, ncclFloat, *bad, comm, NULL), "root");
    BAD_ARGUMENT(ncclScatter(in, out, 4, ncclFloat, *bad, comm, NULL), "root");
    BAD_ARGUMENT(ncclBcast(in, 4, ncclFloat, *bad, comm, NULL), "root");
  }
  verify_member(comm, rank, ranks);
}

CASE(buffers_that_overlap_other_than_in_place, .ranks = 2) {
  float* others_block = in + 8 * (1 - rank);
  BAD_ARGUMENT(ncclAllReduce(in, in + 7, 8, ncclFloat, ncclSum, comm, NULL), "overlap");
  BAD_ARGUMENT(ncclAllReduce(in + 1, in, 8, ncclFloat, ncclSum, comm, NULL), "overlap");
  BAD_ARGUMENT(ncclBroadcast(in, in + 1, 8, ncclFloat, rank, comm, NULL), "overlap");
  BAD_ARGUMENT(ncclReduce(in, in + 1, 8, ncclFloat, ncclSum, rank, comm, NULL), "overlap");
  BAD_ARGUMENT(ncclAllGather(others_block, in, 8, ncclFloat, comm, NULL), "overlap");
  BAD_ARGUMENT(ncclReduceScatter(in, others_block, 8, ncclFloat, ncclSum, comm, NULL), "overlap");
  BAD_ARGUMENT(ncclGather(others_block, in, 8, ncclFloat, rank, comm, NULL), "overlap");
  BAD_ARGUMENT(ncclScatter(in, others_block, 8, ncclFloat, rank, comm, NULL), "overlap");
  BAD_ARGUMENT(ncclAlltoAll(in, in + 8, 8, ncclFloat, comm, NULL), "overlap");
  /* Neighbours do not overlap, and a buffer that this rank does not use may be anywhere. */
  OK(ncclAllReduce(in, in + 8, 8, ncclFloat, ncclSum, comm, NULL));
  OK(ncclBroadcast(in, rank ? in + 1 : in, 8, ncclFloat, 0, comm, NULL));
  verify_member(comm, rank, ranks);
}

CASE(an_unbalanced_group, .ranks = 2) {
  ncclSimInfo_t info = NCCL_SIM_INFO_INITIALIZER;
  BAD_USAGE(ncclGroupEnd(), "group");
  BAD_USAGE(ncclGroupSimulateEnd(&info), "group");
  verify_member(comm, rank, ranks);
}

CASE(a_bad_call_fails_its_whole_group_and_no_later_one, .ranks = 2) {
  int value = 1, sum = 0;
  OK(ncclGroupStart());
  OK(ncclAllReduce(&value, &sum, 1, ncclInt32, ncclSum, comm, NULL));
  BAD_ARGUMENT(ncclSend(in, 4, ncclFloat, 9, comm, NULL), "peer");
  BAD_ARGUMENT(ncclGroupEnd(), "peer");
  EQUAL(sum, 0);
  verify_member(comm, rank, ranks);
}

CASE(a_send_to_oneself_needs_its_receive, .ranks = 1) {
  BAD_USAGE(ncclSend(in, 4, ncclFloat, 0, comm, NULL), "self");
  verify_member(comm, rank, ranks);
}

CASE(a_rank_or_size_out_of_range_at_init, .ranks = 1, .bare = true) {
  ncclUniqueId id = fresh_id();
  BAD_ARGUMENT(ncclCommInitRank(&comm, 2, id, 2), "rank");
  BAD_ARGUMENT(ncclCommInitRank(&comm, 2, id, -1), "-1");
  BAD_ARGUMENT(ncclCommInitRank(&comm, 0, id, 0), "rank");
  BAD_ARGUMENT(ncclCommInitRank(&comm, -3, id, 0), "-3");
  BAD_ARGUMENT(ncclCommInitAll(&comm, -1, NULL), "ndev");
  BAD_ARGUMENT(ncclCommInitRankScalable(&comm, 1, 0, 0, &id, NULL), "nId");
  OK(ncclCommInitRank(&comm, 1, id, 0));
  verify_member(comm, 0, 1);
  OK(ncclCommDestroy(comm));
}

CASE(a_damaged_id, .ranks = 1, .bare = true) {
  ncclUniqueId good = fresh_id(), id = {0};
  BAD_ARGUMENT(ncclCommInitRank(&comm, 2, id, 0), "unique id");
  /* Each is refused from its bytes alone, so nothing connects to a mangled address. */
  for (size_t i = 0; i < sizeof id.internal; i++) {
    id = good;
    id.internal[i] ^= 0x10;
    BAD_ARGUMENT(ncclCommInitRank(&comm, 1, id, 0), "unique id");
  }
}

CASE(a_rank_that_joins_twice, .ranks = 2, .bare = true) {
  BAD_USAGE(ncclCommInitRank(&comm, 2, fresh_id(), 0), "twice");
  barrier();
}

CASE(ranks_that_disagree_on_the_size, .ranks = 2, .bare = true) {
  BAD_USAGE(ncclCommInitRank(&comm, rank ? 71 : 2, fresh_id(), rank), "71");
  barrier();
}

CASE(ranks_that_force_different_algorithms, .ranks = 2, .bare = true) {
  setenv("NCCL_ALGO", rank ? "Ring" : "Tree", 1);
  BAD_USAGE(ncclCommInitRank(&comm, 2, fresh_id(), rank), "NCCL_ALGO");
  barrier();
}

CASE(ranks_that_force_different_protocols, .ranks = 2, .bare = true) {
  setenv("NCCL_PROTO", rank ? "LL" : "Simple", 1);
  BAD_USAGE(ncclCommInitRank(&comm, 2, fresh_id(), rank), "NCCL_PROTO");
  barrier();
}

CASE(an_unknown_algorithm, .ranks = 1, .bare = true, .settings = "NCCL_ALGO=Rnig") {
  BAD_USAGE(ncclCommInitAll(&comm, 1, NULL), "NCCL_ALGO=Rnig");
}

CASE(structures_that_were_not_initialised, .ranks = 1) {
  ncclConfig_t config = {.size = sizeof config};
  ncclCollConfig_t call_config = {.size = sizeof call_config};
  ncclCommProperties_t properties = {.size = sizeof properties};
  ncclSimInfo_t info = {.size = sizeof info};
  ncclComm_t made;
  BAD_ARGUMENT(ncclCommInitRankConfig(&made, 1, fresh_id(), 0, &config), "NCCL_CONFIG_INITIALIZER");
  BAD_ARGUMENT(ncclAllReduceConfig(in, out, 4, ncclFloat, ncclSum, comm, NULL, &call_config),
               "NCCL_COLLCONFIG_INITIALIZER");
  CHECK(ncclCommQueryProperties(comm, &properties) != ncclSuccess);
  CHECK(strstr(ncclGetLastError(comm), "NCCL_COMM_PROPERTIES_INITIALIZER"));
  OK(ncclGroupStart());
  BAD_ARGUMENT(ncclGroupSimulateEnd(&info), "NCCL_SIM_INFO_INITIALIZER");
  verify_member(comm, rank, ranks);
}

CASE(bad_values_in_a_config, .ranks = 1, .bare = true) {
  const ncclConfig_t unset = NCCL_CONFIG_INITIALIZER;
  ncclConfig_t config = unset;
  config.blocking = 2;
  BAD_ARGUMENT(ncclCommInitRankConfig(&comm, 1, fresh_id(), 0, &config), "blocking");
  config = unset, config.minCTAs = 4, config.maxCTAs = 2;
  BAD_ARGUMENT(ncclCommInitRankConfig(&comm, 1, fresh_id(), 0, &config), "CTAs");
  config = unset, config.netName = "Pigeon";
  BAD_USAGE(ncclCommInitRankConfig(&comm, 1, fresh_id(), 0, &config), "Pigeon");
}

CASE(bad_arguments_to_communicator_calls, .ranks = 2) {
  ncclComm_t made;
  uint64_t value;
  BAD_ARGUMENT(ncclCommShrink(comm, (int[]){5}, 1, &made, NULL, 0), "5");
  BAD_ARGUMENT(ncclCommShrink(comm, &rank, 1, &made, NULL, 0), "exclude");
  BAD_ARGUMENT(ncclCommGrow(comm, 1, NULL, -1, &made, NULL), "ranks");
  BAD_ARGUMENT(ncclCommRevoke(comm, 1), "flags");
  BAD_ARGUMENT(ncclCommMemStats(comm, 17, &value), "stat");
  CHECK(ncclCommDeregister(comm, in) != ncclSuccess);
  CHECK(ncclMemFree(in) != ncclSuccess);
  CHECK(strstr(ncclGetLastError(NULL), "ncclMemAlloc"));
  verify_member(comm, rank, ranks);
}
