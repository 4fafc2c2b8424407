/* Runs a collective on known inputs and compares its output, bit for bit, with a sequential model.
 * It also sees that inputs, and the bytes round each buffer, are left alone. */
#ifndef MODEL_H
#define MODEL_H

#include "harness.h"

enum collective {
  ALL_REDUCE,
  REDUCE,
  REDUCE_SCATTER,
  BROADCAST,
  BCAST,
  ALL_GATHER,
  ALL_TO_ALL,
  GATHER,
  SCATTER,
  COLLECTIVES
};

enum memory { ORDINARY, MEM_ALLOC, REGISTERED, MEM_ALLOC_REGISTERED };

/* Inputs are chosen so that every order of reduction is exact. That holds for fp8 on up to 4 ranks,
 * and for an average of floats on a power of two. */
struct call {
  enum collective collective;
  size_t count;
  ncclDataType_t type;
  ncclRedOp_t op; /* a created one must multiply by scalar_of(rank) */
  int root;
  bool in_place;
  int salt;                           /* gives other inputs to an otherwise equal call */
  size_t input_offset, output_offset; /* bytes past an aligned address */
  enum memory memory;
  bool config_form;
  const ncclCollConfig_t* config;
};

/* A float32 sum unless the further fields say otherwise. */
#define CALL(kind, elements, ...) \
  ((struct call){.collective = kind, .count = elements, .type = ncclFloat32, __VA_ARGS__})

struct trial;
struct trial* prepare(ncclComm_t comm, struct call call);
ncclResult_t issue(struct trial* trial);
/* Checks the outcome and frees the trial. */
void conclude(struct trial* trial);

/* All three steps, on one communicator or on all that this thread drives. */
void verify(ncclComm_t comm, struct call call);
void verify_driven(struct call call);

/* Sees that `comm` has this shape and can all-reduce. */
void verify_member(ncclComm_t comm, int rank, int ranks);

int scalar_of(int rank);
/* Writes `value`, which the type must hold exactly. */
void store(void* to, ncclDataType_t type, double value);

#endif
