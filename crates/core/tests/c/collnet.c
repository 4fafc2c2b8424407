/* A CollNet for members that are threads of one process, as ncclCollNetPlugin_v<V>. It declares the
 * table by itself, so it checks our layouts. It sums int32 only, takes few and small requests, insists
 * on registered memory, and its connect blocks until all members have come. */
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OK = 0, SYSTEM_ERROR = 2, INVALID_ARGUMENT = 4, INT32 = 2, SUM = 0, DEPTH = 3, MOST = 8 };
enum { LARGEST_REQUEST = V >= 9 ? 1 << 16 : 1 << 30 };
#if V >= 8
typedef size_t length_t;
#else
typedef int length_t;
#endif
#if V >= 9
typedef size_t count_t;
#else
typedef int count_t;
#endif
typedef void (*logger_t)(int, unsigned long, const char*, int, const char*, ...);

struct properties {
  const char *name, *pci_path;
  uint64_t guid;
  int ptr_support;
#if V >= 8
  int reg_is_global;
#endif
#if V >= 9
  int force_flush;
#endif
  int speed, port;
  float latency;
  int max_comms, max_recvs;
#if V >= 7
  int device_type, device_version;
#endif
#if V >= 9
  int members[1 + (V >= 12 ? 8 : 4)];
  size_t max_p2p_bytes, max_coll_bytes;
#endif
};

struct request {
  struct member* member;
  const int32_t* send;
  int32_t* receive;
  size_t count, number;
};
struct member {
  struct group* group;
  size_t posted, tested;
  int has_left;
  struct request requests[DEPTH];
};
struct group {
  int size, arrived;
  size_t reduced;
  struct member members[MOST];
};
struct region {
  char *start, *end;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t arrival = PTHREAD_COND_INITIALIZER;
static logger_t logger;
static int context;
/* For the test to read and set. */
_Atomic long elements, open_objects, refuses, adds_wrongly;

#if V >= 11
static int init(void** out, uint64_t id, logger_t log) { return *out = &context, logger = log, OK; }
#else
static int init(logger_t log) { return logger = log, OK; }
#endif
static int devices(int* count) { return *count = 1, OK; }

static int get_properties(int device, struct properties* out) {
  *out = (struct properties){.name = "switch0", .ptr_support = 1, .speed = 100000};
#if V >= 9
  out->max_p2p_bytes = 1 << 30, out->max_coll_bytes = LARGEST_REQUEST;
#endif
  return OK;
}

/* Each handle points to a group, and the first member's is used. */
static int listen_on(int device, void* handle, void** out) {
  *out = calloc(1, sizeof(struct group));
  memcpy(handle, out, sizeof *out);
  return open_objects++, OK;
}

static int listen_in(void* given, int device, void* handle, void** out) {
  return given == &context ? listen_on(device, handle, out) : INVALID_ARGUMENT;
}

static int connect_all(void* handles[], int size, int rank, void* listening, void** out) {
  struct group* group = *(struct group**)handles[0];
  if (*(void**)handles[rank] != listening) return INVALID_ARGUMENT;
  pthread_mutex_lock(&lock);
  group->size = size, group->arrived++, group->members[rank].group = group;
  pthread_cond_broadcast(&arrival);
  while (group->arrived < size) pthread_cond_wait(&arrival, &lock);
  pthread_mutex_unlock(&lock);
  if (refuses && rank == 1) return logger(2, 0, "", 0, "no tree is free"), SYSTEM_ERROR;
  return *out = &group->members[rank], open_objects++, OK;
}

static int reduce_support(int type, int op, int* out) { return *out = type == INT32 && op == SUM, OK; }

static int reg_mr(void* comm, void* data, length_t size, int type, void** out) {
  struct region* region = *out = malloc(sizeof *region);
  *region = (struct region){data, (char*)data + size};
  return open_objects++, OK;
}

static int dereg_mr(void* comm, void* region) { return free(region), open_objects--, OK; }

static int covers(struct region* region, void* data, size_t bytes) {
  return region && region->start <= (char*)data && (char*)data + bytes <= region->end;
}

static int iallreduce(struct member* member, void* send, void* receive, count_t count, int type,
                      int op, void* send_region, void* receive_region, void** out) {
  size_t bytes = 4 * (size_t)count;
  if (type != INT32 || op != SUM || !count || bytes > LARGEST_REQUEST ||
      !covers(send_region, send, bytes) || !covers(receive_region, receive, bytes))
    return INVALID_ARGUMENT;
  if (member->posted - member->tested == DEPTH) return *out = NULL, OK;
  pthread_mutex_lock(&lock);
  struct request* request = *out = &member->requests[member->posted % DEPTH];
  *request = (struct request){member, send, receive, count, member->posted++};
  pthread_mutex_unlock(&lock);
  return OK;
}

static void reduce_next(struct group* group) {
  struct request* all[MOST];
  for (int m = 0; m < group->size; m++) {
    if (group->members[m].has_left || group->members[m].posted == group->reduced) return;
    all[m] = &group->members[m].requests[group->reduced % DEPTH];
  }
  for (size_t i = 0; i < all[0]->count; i++) {
    uint32_t sum = 0;
    for (int m = 0; m < group->size; m++) sum += all[m]->send[i];
    for (int m = 0; m < group->size; m++) all[m]->receive[i] = sum + adds_wrongly;
  }
  elements += all[0]->count, group->reduced++;
}

static int test(struct request* request, int* done, int* size) {
  pthread_mutex_lock(&lock);
  reduce_next(request->member->group);
  *done = request->member->group->reduced > request->number;
  request->member->tested += *done;
  pthread_mutex_unlock(&lock);
  return OK;
}

static int close_one(void* object) { return open_objects--, OK; }

/* Its buffers go next, whatever requests it has left. */
static int close_coll(struct member* member) {
  pthread_mutex_lock(&lock);
  member->has_left = 1;
  pthread_mutex_unlock(&lock);
  return close_one(member);
}

static int unexpected(void) { abort(); }

#define PASTE(a, b) a##b
#define TABLE(version) PASTE(ncclCollNetPlugin_v, version)
const void* TABLE(V)[] = {
    "Threads", init, devices, get_properties, V >= 11 ? (void*)listen_in : (void*)listen_on,
    connect_all, reduce_support, reg_mr, /* regMrDmaBuf */ NULL, dereg_mr, iallreduce,
#if V >= 8
    /* iallgather */ unexpected, /* ireducescatter */ unexpected,
#endif
    /* iflush */ unexpected, test, close_coll, /* closeListen */ close_one,
#if V >= 9
    /* makeVDevice */ unexpected,
#endif
#if V >= 11
    /* finalize */ close_one,
#endif
};
