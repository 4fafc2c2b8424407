/* Every collective, type and operator. */
#include <math.h>

#include "model.h"

/* Round the limits of a line, a slot and a whole FIFO, and mostly odd. */
static const size_t counts[] = {0, 1, 2, 3, 7, 13, 255, 256, 1021, 4099, 16384, 65537, 300007};

CASE(all_reduce_sweep) {
  FOR_EACH(count, counts) {
    verify_driven(CALL(ALL_REDUCE, *count));
    verify_driven(CALL(ALL_REDUCE, *count, .in_place = true, .input_offset = 4));
    verify_driven(CALL(ALL_REDUCE, *count, .salt = 1, .input_offset = 1, .output_offset = 6));
    verify_driven(
        CALL(ALL_REDUCE, *count, .type = ncclUint8, .input_offset = 3, .output_offset = 1));
  }
  verify_driven(CALL(ALL_REDUCE, 2500001, .output_offset = 12));
}

CASE(all_reduce_256_mib) {
  verify_driven(CALL(ALL_REDUCE, 64 << 20));
  verify_driven(CALL(ALL_REDUCE, (64 << 20) - 1, .in_place = true, .input_offset = 4));
}

CASE(every_collective_and_root) {
  static const size_t some_counts[] = {0, 1, 37, 4099, 150001};
  for (enum collective kind = 0; kind < COLLECTIVES; kind++) {
    FOR_EACH(count, some_counts) {
      verify_driven(CALL(kind, *count, .root = ranks - 1, .input_offset = 4));
      verify_driven(CALL(kind, *count, .root = ranks / 2, .in_place = true, .type = ncclInt8));
    }
    for (int root = 0; root < ranks; root++)
      verify_driven(CALL(kind, 301, .root = root, .salt = root, .in_place = root % 2));
  }
}

CASE(a_buffer_above_4_gib, .ranks = 2, .slow = true) {
  size_t count = ((size_t)4 << 30) + 4099;
  verify(comm, CALL(ALL_REDUCE, count, .type = ncclUint8, .in_place = true));
  verify(comm, CALL(BCAST, count, .type = ncclUint8));
}

CASE(every_type_and_operator, .ranks = 4, .each_transport = true) {
  for (ncclDataType_t type = 0; type < ncclNumTypes; type++) {
    for (ncclRedOp_t op = 0; op < ncclNumOps; op++) {
      for (enum collective kind = ALL_REDUCE; kind <= REDUCE_SCATTER; kind++)
        verify(comm, CALL(kind, 131, .type = type, .op = op, .root = 2));
      verify(comm, CALL(ALL_REDUCE, 70001, .type = type, .op = op, .in_place = true));
    }
    for (enum collective kind = BROADCAST; kind < COLLECTIVES; kind++)
      verify(comm, CALL(kind, 131, .type = type, .root = 1));
  }
}

CASE(an_average_over_three_ranks_rounds_integers_towards_zero, .ranks = 3) {
  for (ncclDataType_t type = ncclInt8; type <= ncclUint64; type++)
    verify(comm, CALL(ALL_REDUCE, 1001, .type = type, .op = ncclAvg));
  float value = rank * rank;
  OK(ncclAllReduce(&value, &value, 1, ncclFloat32, ncclAvg, comm, NULL));
  CHECK(fabsf(value - 5.0f / 3) < 1e-6f);
}

CASE(pre_mul_sum_with_both_kinds_of_scalar) {
  for (ncclDataType_t type = 0; type < ncclNumTypes; type++) {
    /* An immediate scalar is read at creation, the other kind when the collective runs. */
    uint64_t early, late;
    ncclRedOp_t ops[2];
    store(&early, type, scalar_of(rank));
    store(&late, type, 4);
    OK(ncclRedOpCreatePreMulSum(&ops[0], &early, type, ncclScalarHostImmediate, comm));
    OK(ncclRedOpCreatePreMulSum(&ops[1], &late, type, ncclScalarDevice, comm));
    store(&early, type, 4);
    store(&late, type, scalar_of(rank));
    FOR_EACH(op, ops) {
      for (enum collective kind = ALL_REDUCE; kind <= REDUCE_SCATTER; kind++) {
        verify(comm, CALL(kind, 67, .type = type, .op = *op));
        verify(comm, CALL(kind, 40001, .type = type, .op = *op, .in_place = true));
      }
      OK(ncclRedOpDestroy(*op, comm));
    }
  }
}

CASE(an_operator_may_be_destroyed_before_its_group_ends, .ranks = 2) {
  float scalar = scalar_of(rank);
  ncclRedOp_t op;
  OK(ncclRedOpCreatePreMulSum(&op, &scalar, ncclFloat32, ncclScalarHostImmediate, comm));
  struct trial* trial = prepare(comm, CALL(ALL_REDUCE, 100, .op = op));
  OK(ncclGroupStart());
  OK(issue(trial));
  OK(ncclRedOpDestroy(op, comm));
  OK(ncclGroupEnd());
  conclude(trial);
}

/* Of such different sizes that each order of addition gives other bits. */
static float rough(int rank, size_t index) {
  return sinf(index * 8 + rank) * (1 << (index + 3 * rank) % 11);
}

CASE(all_ranks_get_the_same_bits_from_an_inexact_sum) {
  FOR_EACH(count, counts) {
    size_t bytes = *count * sizeof(float);
    float *own = malloc(bytes + 1), *first = malloc(bytes + 1);
    for (size_t i = 0; i < *count; i++) own[i] = rough(rank, i);
    OK(ncclAllReduce(own, own, *count, ncclFloat32, ncclSum, comm, NULL));
    OK(ncclBroadcast(own, first, *count, ncclFloat32, 0, comm, NULL));
    CHECK(!memcmp(own, first, bytes));
    free(own), free(first);
  }
}

static uint16_t to_bfloat16(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static float from_bfloat16(uint16_t half) {
  float value;
  return memcpy(&value, &(uint32_t){(uint32_t)half << 16}, sizeof value), value;
}

CASE(deterministic_sums_go_in_rank_order_and_round_once, .ranks = 5, .each_transport = true,
     .settings = "FERRULE_DETERMINISTIC=1") {
  FOR_EACH(count, counts) {
    float* wide = malloc(*count * sizeof *wide + 1);
    uint16_t* narrow = malloc(*count * sizeof *narrow + 1);
    for (size_t i = 0; i < *count; i++) narrow[i] = to_bfloat16(wide[i] = rough(rank, i));
    OK(ncclAllReduce(wide, wide, *count, ncclFloat32, ncclSum, comm, NULL));
    OK(ncclAllReduce(narrow, narrow, *count, ncclBfloat16, ncclSum, comm, NULL));
    for (size_t i = rank; i < *count; i += 7) {
      float wide_sum = rough(0, i), narrow_sum = from_bfloat16(to_bfloat16(wide_sum));
      for (int other = 1; other < ranks; other++) {
        wide_sum += rough(other, i);
        narrow_sum += from_bfloat16(to_bfloat16(rough(other, i)));
      }
      CHECK(wide[i] == wide_sum);
      EQUAL(narrow[i], to_bfloat16(narrow_sum));
    }
    free(wide), free(narrow);
  }
}

CASE(config_forms_take_no_config_or_any_hints, .ranks = 3) {
  ncclConfigExt_t vendor_option = {.key = {.vendorId = 4711, .optionId = 1}, .val.i = 3};
  ncclCollConfig_t unset = NCCL_COLLCONFIG_INITIALIZER, hints = NCCL_COLLCONFIG_INITIALIZER;
  hints.ext = &vendor_option, hints.minCTAs = 1, hints.maxCTAs = 1, hints.nvlsCTAs = 4;
  hints.algSelection = "", hints.CTAPolicy = NCCL_CTA_POLICY_EFFICIENCY, hints.userProfilerTag = 7;
  const ncclCollConfig_t* configs[] = {NULL, &unset, &hints};
  FOR_EACH(config, configs) {
    for (enum collective kind = 0; kind < COLLECTIVES; kind++)
      verify(comm, CALL(kind, 20001, .root = 1, .salt = config - configs, .config_form = true,
                        .config = *config));
  }
}

CASE(a_config_selects_an_algorithm_or_says_that_it_cannot, .ranks = 3) {
  ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
  struct call call = CALL(ALL_REDUCE, 5001, .config_form = true, .config = &config);
  config.algSelection = "Ring";
  verify(comm, call);

  config.algSelection = "NVLS";
  struct trial* trial = prepare(comm, call);
  ncclResult_t result = issue(trial);
  CHECK(result == ncclInvalidUsage || result == ncclInvalidArgument);
  CHECK(strstr(ncclGetLastError(comm), "NVLS"));
  config.forceAlgSelection = 0;
  OK(issue(trial));
  conclude(trial);
}

CASE(small_buffers_and_many_channels, .ranks = 3, .each_transport = true,
     .settings = "NCCL_BUFFSIZE=4096 NCCL_MIN_NCHANNELS=4") {
  for (enum collective kind = 0; kind < COLLECTIVES; kind++) {
    verify(comm, CALL(kind, 3, .root = 2));
    verify(comm, CALL(kind, 30011, .root = 1, .in_place = true));
  }
}

CASE(ranks_may_describe_moved_bytes_by_different_types, .ranks = 2) {
  int32_t words[2] = {rank ? 0 : 5, rank ? 0 : -6};
  OK(ncclBcast(words, rank ? 8 : 2, rank ? ncclUint8 : ncclInt32, 0, comm, NULL));
  CHECK(words[0] == 5 && words[1] == -6);
}

CASE(a_host_rank_ignores_the_stream, .ranks = 2) {
  int value = rank + 1;
  OK(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, (cudaStream_t)0x10));
  EQUAL(value, 3);
}
