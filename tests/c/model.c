#include "model.h"

#include <math.h>
#include <sys/mman.h>
#include <unistd.h>

/* Values repeat after this many elements, so that large buffers fill and check at memory speed. It
 * is prime: no slip by whole chunks or slices lands on equal values. */
enum { PERIOD = 2039, GUARD = 64, POISON = 0xa5 };

static const struct format {
  size_t size;
  bool is_signed;
  int exponent_bits; /* 0 for integers */
} formats[ncclNumTypes] = {
    [ncclInt8] = {1, true, 0},     [ncclUint8] = {1, false, 0},     [ncclInt32] = {4, true, 0},
    [ncclUint32] = {4, false, 0},  [ncclInt64] = {8, true, 0},      [ncclUint64] = {8, false, 0},
    [ncclFloat16] = {2, true, 5},  [ncclFloat32] = {4, true, 8},    [ncclFloat64] = {8, true, 11},
    [ncclBfloat16] = {2, true, 8}, [ncclFloat8e4m3] = {1, true, 4}, [ncclFloat8e5m2] = {1, true, 5},
};

static const char* const names[COLLECTIVES] = {"AllReduce", "Reduce", "ReduceScatter",
                                               "Broadcast", "Bcast",  "AllGather",
                                               "AlltoAll",  "Gather", "Scatter"};

struct buffer {
  unsigned char *allocation, *data;
  size_t bytes;
  void* registration;
};

struct trial {
  struct call call;
  ncclComm_t comm;
  int rank, ranks;
  size_t block_bytes;
  int input_blocks, output_blocks; /* 0 where this rank has no such buffer */
  unsigned char *input, *output;
  struct buffer buffers[2];
};

#define FAIL_IN(t, format, ...)                                                                \
  FAIL(                                                                                        \
      "%s on %d ranks, count %zu, type %d, op %d, root %d, in place %d, offsets %zu and %zu, " \
      "memory %d: " format,                                                                    \
      names[(t)->call.collective], (t)->ranks, (t)->call.count, (t)->call.type, (t)->call.op,  \
      (t)->call.root, (t)->call.in_place, (t)->call.input_offset, (t)->call.output_offset,     \
      (t)->call.memory, __VA_ARGS__)

int scalar_of(int rank) { return (int[]){2, -1, 1, -2}[rank % 4]; }

static int mantissa_bits(struct format format) {
  return format.size * 8 - 1 - format.exponent_bits;
}

void store(void* to, ncclDataType_t type, double value) {
  struct format format = formats[type];
  uint64_t bits = (int64_t)value;
  if (format.exponent_bits && value != 0) {
    int exponent, mantissa = mantissa_bits(format), bias = (1 << (format.exponent_bits - 1)) - 1;
    double fraction = ldexp(2 * frexp(fabs(value), &exponent) - 1, mantissa);
    CHECK(fraction == floor(fraction) && exponent - 1 + bias > 0);
    bits = (uint64_t)(value < 0) << (format.size * 8 - 1) |
           (uint64_t)(exponent - 1 + bias) << mantissa | (uint64_t)fraction;
  }
  memcpy(to, &bits, format.size);
}

static uint64_t noise(const struct trial* t, int rank, int block, size_t index) {
  const struct call* call = &t->call;
  uint64_t parts[] = {call->count, call->salt * 2 + call->in_place, rank * MAX_RANKS + block,
                      index};
  uint64_t state = call->collective + 1;
  FOR_EACH(part, parts) {
    state = (state ^ *part) * 0x9e3779b97f4a7c15;
    state ^= state >> 29;
  }
  return state;
}

static double float_input(const struct trial* t, int rank, int block, size_t index) {
  uint64_t bits = noise(t, rank, block, index);
  if (t->call.op == ncclProd) return (double[]){1, -1, 2, -2, 0.5, -0.5}[bits % 6];
  /* The sum over ranks of twice this is still a whole number that the type holds. */
  int64_t limit = ((int64_t)1 << mantissa_bits(formats[t->call.type])) / t->ranks;
  CHECK(limit > 0);
  return (int64_t)(bits % (2 * limit + 1)) - limit;
}

/* Any bit pattern, so that sums and products wrap; an average's inputs stay small. */
static __int128 integer_input(const struct trial* t, int rank, int block, size_t index) {
  struct format format = formats[t->call.type];
  int unused = 64 - 8 * format.size + (t->call.op == ncclAvg ? 3 : 0);
  uint64_t bits = noise(t, rank, block, index);
  return format.is_signed ? (__int128)((int64_t)bits >> unused) : bits >> unused;
}

/* The reduction of every rank's element, into `result`. */
#define REDUCE_INTO(result, input, multiply)                          \
  for (int rank = 0; rank < t->ranks; rank++) {                       \
    __typeof__(result) value = input(t, rank, block, index);          \
    if (op >= ncclNumOps) value *= scalar_of(rank);                   \
    if (rank == 0) result = value;                                    \
    else if (op == ncclProd) result = multiply;                       \
    else if (op == ncclMax) result = value > result ? value : result; \
    else if (op == ncclMin) result = value < result ? value : result; \
    else result += value;                                             \
  }                                                                   \
  if (op == ncclAvg) result /= t->ranks

enum { REDUCED = -1 };

/* Writes an element of `source`'s input, or of the reduction. */
static void element(void* to, const struct trial* t, int source, int block, size_t index) {
  ncclRedOp_t op = t->call.op;
  if (formats[t->call.type].exponent_bits) {
    double result = source == REDUCED ? 0 : float_input(t, source, block, index);
    if (source == REDUCED) {
      REDUCE_INTO(result, float_input, result * value);
    }
    store(to, t->call.type, result);
  } else {
    __int128 result = source == REDUCED ? 0 : integer_input(t, source, block, index);
    if (source == REDUCED) {
      REDUCE_INTO(result, integer_input, (uint64_t)result * (uint64_t)value);
    }
    memcpy(to, &result, formats[t->call.type].size);
  }
}

enum visit { FILL, COMPARE_INPUT, COMPARE_OUTPUT };

static void visit(enum visit what, const struct trial* t, unsigned char* data, int source,
                  int block) {
  unsigned char period[PERIOD * 8];
  size_t size = formats[t->call.type].size;
  for (size_t i = 0; i < PERIOD && i < t->call.count; i++)
    element(period + i * size, t, source, block, i);
  for (size_t done = 0; done < t->block_bytes; done += PERIOD * size) {
    size_t bytes = t->block_bytes - done < PERIOD * size ? t->block_bytes - done : PERIOD * size;
    if (what == FILL) {
      memcpy(data + done, period, bytes);
    } else if (memcmp(data + done, period, bytes)) {
      size_t at = 0;
      while (!memcmp(data + done + at, period + at, size)) at += size;
      unsigned long long got = 0, wanted = 0;
      memcpy(&got, data + done + at, size);
      memcpy(&wanted, period + at, size);
      FAIL_IN(t, "%s element %zu (source %d, block %d) is %#llx, not %#llx",
              what == COMPARE_INPUT ? "input" : "output", (done + at) / size, source, block, got,
              wanted);
    }
  }
}

static bool is_mem_alloc(const struct trial* t) {
  return t->call.memory == MEM_ALLOC || t->call.memory == MEM_ALLOC_REGISTERED;
}

static unsigned char* allocate(struct trial* t, struct buffer* buffer, int blocks, size_t offset) {
  if (blocks == 0) return NULL;
  buffer->bytes = blocks * t->block_bytes;
  size_t total = (GUARD + offset + buffer->bytes + GUARD + 63) / 64 * 64;
  void* allocation;
  if (is_mem_alloc(t)) OK(ncclMemAlloc(&allocation, total));
  else CHECK(allocation = aligned_alloc(64, total));
  if (t->call.memory >= REGISTERED)
    OK(ncclCommRegister(t->comm, allocation, total, &buffer->registration));
  /* Faulting in small pages would take most of a large case's time. */
  if (total > 16 << 20)
    madvise((void*)((uintptr_t)allocation & -sysconf(_SC_PAGESIZE)), total, MADV_HUGEPAGE);
  buffer->allocation = memset(allocation, POISON, total);
  return buffer->data = buffer->allocation + GUARD + offset;
}

static void release(struct trial* t, struct buffer* buffer) {
  if (!buffer->allocation) return;
  for (int i = 0; i < GUARD; i++)
    if (buffer->data[-1 - i] != POISON || buffer->data[buffer->bytes + i] != POISON)
      FAIL_IN(t, "a byte %d from a buffer's end was written", i);
  if (t->call.memory >= REGISTERED) OK(ncclCommDeregister(t->comm, buffer->registration));
  if (is_mem_alloc(t)) OK(ncclMemFree(buffer->allocation));
  else free(buffer->allocation);
}

struct trial* prepare(ncclComm_t comm, struct call call) {
  struct trial* t = calloc(1, sizeof *t);
  enum collective kind = call.collective;
  if (kind == BCAST) call.in_place = true;
  t->call = call, t->comm = comm, t->block_bytes = call.count * formats[call.type].size;
  OK(ncclCommUserRank(comm, &t->rank));
  OK(ncclCommCount(comm, &t->ranks));

  int in = kind == REDUCE_SCATTER || kind == ALL_TO_ALL || kind == SCATTER ? t->ranks : 1;
  int out = kind == ALL_GATHER || kind == ALL_TO_ALL || kind == GATHER ? t->ranks : 1;
  if (t->rank != call.root && (kind == BROADCAST || kind == BCAST || kind == SCATTER)) in = 0;
  if (t->rank != call.root && (kind == REDUCE || kind == GATHER)) out = 0;
  t->input_blocks = in, t->output_blocks = out;

  if (call.in_place && in && out) {
    unsigned char* whole = allocate(t, &t->buffers[0], in > out ? in : out, call.input_offset);
    t->input = whole + (in < out ? t->rank * t->block_bytes : 0);
    t->output = whole + (out < in ? t->rank * t->block_bytes : 0);
  } else {
    t->input = allocate(t, &t->buffers[0], in, call.input_offset);
    t->output = allocate(t, &t->buffers[1], out, call.output_offset);
  }
  for (int i = 0; i < in; i++) visit(FILL, t, t->input + i * t->block_bytes, t->rank, i);
  return t;
}

ncclResult_t issue(struct trial* t) {
  struct call c = t->call;
#define EITHER_FORM(name, ...)                                                                \
  (c.config_form ? name##Config(t->input, t->output, c.count, c.type, ##__VA_ARGS__, t->comm, \
                                NULL, c.config)                                               \
                 : name(t->input, t->output, c.count, c.type, ##__VA_ARGS__, t->comm, NULL))
  switch (c.collective) {
    case ALL_REDUCE: return EITHER_FORM(ncclAllReduce, c.op);
    case REDUCE: return EITHER_FORM(ncclReduce, c.op, c.root);
    case REDUCE_SCATTER: return EITHER_FORM(ncclReduceScatter, c.op);
    case BROADCAST: return EITHER_FORM(ncclBroadcast, c.root);
    case ALL_GATHER: return EITHER_FORM(ncclAllGather);
    case ALL_TO_ALL: return EITHER_FORM(ncclAlltoAll);
    case GATHER: return EITHER_FORM(ncclGather, c.root);
    case SCATTER: return EITHER_FORM(ncclScatter, c.root);
    default: return ncclBcast(t->output, c.count, c.type, c.root, t->comm, NULL);
  }
}

void conclude(struct trial* t) {
  enum collective kind = t->call.collective;
  for (int i = 0; i < t->output_blocks; i++) {
    bool from_root = kind == BROADCAST || kind == BCAST || kind == SCATTER;
    bool own_block = kind == REDUCE_SCATTER || kind == ALL_TO_ALL || kind == SCATTER;
    int source = kind <= REDUCE_SCATTER ? REDUCED : from_root ? t->call.root : i;
    visit(COMPARE_OUTPUT, t, t->output + i * t->block_bytes, source, own_block ? t->rank : 0);
  }
  for (int i = 0; i < t->input_blocks; i++) {
    unsigned char* block = t->input + i * t->block_bytes;
    bool overwritten =
        kind == ALL_TO_ALL ? t->call.in_place : kind <= REDUCE_SCATTER && block == t->output;
    if (!overwritten) visit(COMPARE_INPUT, t, block, t->rank, i);
  }
  FOR_EACH(buffer, t->buffers) release(t, buffer);
  free(t);
}

static void must_succeed(const struct trial* t, ncclResult_t result) {
  result = settle(t->comm, result);
  if (result != ncclSuccess) FAIL_IN(t, "result %d: %s", result, ncclGetLastError(NULL));
}

void verify(ncclComm_t comm, struct call call) {
  struct trial* trial = prepare(comm, call);
  must_succeed(trial, issue(trial));
  conclude(trial);
}

void verify_driven(struct call call) {
  if (driven.count == 1) return verify(driven.comms[0], call);
  struct trial* trials[MAX_RANKS];
  OK(ncclGroupStart());
  for (int i = 0; i < driven.count; i++) {
    trials[i] = prepare(driven.comms[i], call);
    must_succeed(trials[i], issue(trials[i]));
  }
  must_succeed(trials[0], ncclGroupEnd());
  for (int i = 0; i < driven.count; i++) conclude(trials[i]);
}

void verify_member(ncclComm_t comm, int rank, int ranks) {
  int number;
  OK(ncclCommUserRank(comm, &number));
  EQUAL(number, rank);
  OK(ncclCommCount(comm, &number));
  EQUAL(number, ranks);
  verify(comm, CALL(ALL_REDUCE, 1001));
}
