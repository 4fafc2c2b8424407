/* The library as a guest in a process: what it reports, what it holds, and fork. */
#include <dirent.h>
#include <ferrule.h>
#include <malloc.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

#include "model.h"

CASE(versions_and_error_strings, .ranks = 1, .bare = true) {
  int version;
  OK(pncclGetVersion(&version));
  EQUAL(version, NCCL_VERSION_CODE);
  CHECK(strstr(ferruleGetVersionString(), FERRULE_VERSION));
  CHECK(!strcmp(ncclGetLastError(NULL), ""));
  for (ncclResult_t a = 0; a <= ncclNumResults; a++)
    for (ncclResult_t b = 0; b < a; b++)
      CHECK(strcmp(ncclGetErrorString(a), ncclGetErrorString(b)));
  CHECK(*ncclGetErrorString((ncclResult_t)-7));
}

CASE(settings_are_read_by_handle, .ranks = 1, .bare = true,
     .settings = "NCCL_BUFFSIZE=65536 NCCL_MAX_NCHANNELS=3 NCCL_ALGO=Ring") {
  ncclParamHandle_t channels, size, algorithm;
  OK(ncclParamBind(&channels, "NCCL_MAX_NCHANNELS"));
  OK(ncclParamBind(&size, "NCCL_BUFFSIZE"));
  OK(ncclParamBind(&algorithm, "NCCL_ALGO"));
#define READS_THREE(type, function)           \
  do {                                        \
    type values[2] = {0, 99};                 \
    OK(function(channels, values));           \
    CHECK(values[0] == 3 && values[1] == 99); \
  } while (0)
  READS_THREE(int8_t, ncclParamGetI8);
  READS_THREE(int16_t, ncclParamGetI16);
  READS_THREE(int32_t, ncclParamGetI32);
  READS_THREE(int64_t, ncclParamGetI64);
  READS_THREE(uint8_t, ncclParamGetU8);
  READS_THREE(uint16_t, ncclParamGetU16);
  READS_THREE(uint32_t, ncclParamGetU32);
  READS_THREE(uint64_t, ncclParamGetU64);

  const char* text;
  char bytes[16] = {0};
  int length;
  OK(ncclParamGetStr(algorithm, &text));
  CHECK(!strcmp(text, "Ring"));
  OK(ncclParamGet(algorithm, bytes, sizeof bytes, &length));
  CHECK(length >= 4 && !strcmp(bytes, "Ring"));
  CHECK(ncclParamGet(algorithm, bytes, 2, &length) == ncclInvalidArgument);
  BAD_ARGUMENT(ncclParamGetU16(size, &(uint16_t){0}), "NCCL_BUFFSIZE");
  BAD_ARGUMENT(ncclParamGetI32(algorithm, &length), "NCCL_ALGO");
  BAD_ARGUMENT(ncclParamBind(&size, "NCCL_NO_SUCH_THING"), "NCCL_NO_SUCH_THING");
  BAD_ARGUMENT(ncclParamBind(&size, NULL), "key");
  CHECK(ncclParamGetI32(NULL, &length) == ncclInvalidArgument);
}

CASE(settings_are_listed_and_read_by_name, .ranks = 1, .bare = true,
     .settings = "NCCL_BUFFSIZE=65536") {
  const char **keys, *value;
  int count, length, seen = 0;
  OK(ncclParamGetAllParameterKeys(&keys, &count));
  for (int i = 0; i < count; i++) {
    OK(ncclParamGetParameter(keys[i], &value, &length));
    EQUAL(length, strlen(value));
    if (!strcmp(keys[i], "NCCL_BUFFSIZE")) seen += !strcmp(value, "65536");
    if (!strcmp(keys[i], "FERRULE_DETERMINISTIC")) seen += !strcmp(value, "0");
  }
  EQUAL(seen, 2);
}

/* NVIDIA's header hides the first behind a macro, and declares the second nowhere. */
#undef ncclResetDebugInit
void ncclResetDebugInit(void), ncclResetDebugInitInternal(void);

CASE(logging_is_set_up_again_on_request, .ranks = 1, .settings = "NCCL_BUFFSIZE=65536") {
  void (*resets[])(void) = {ncclResetDebugInit, ncclResetDebugInitInternal};
  FOR_EACH(reset, resets) {
    char path[] = "/tmp/ferrule-log-XXXXXX", log[1 << 16] = {0};
    int file = mkstemp(path);
    setenv("NCCL_DEBUG", "INFO", 1);
    setenv("NCCL_DEBUG_FILE", path, 1);
    (*reset)();
    ncclParamDumpAll();
    CHECK(!unlink(path) && read(file, log, sizeof log - 1) > 0);
    CHECK(strstr(log, "NCCL_BUFFSIZE") && strstr(log, "65536"));
  }
}

static void in_a_child(void (*work)(ncclComm_t), ncclComm_t comm) {
  pid_t child = fork();
  if (child == 0) work(comm), exit(0);
  int status;
  EQUAL(waitpid(child, &status, 0), child);
  EQUAL(status, 0);
}

static void load_data(ncclComm_t parents) {}

static void become_ranks(ncclComm_t parents) {
  int value = 0;
  CHECK(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, parents, NULL) != ncclSuccess);
  driven.count = 2;
  OK(ncclCommInitAll(driven.comms, 2, NULL));
  verify_driven(CALL(ALL_REDUCE, 5003));
  for (int i = 0; i < 2; i++) OK(ncclCommDestroy(driven.comms[i]));
}

CASE(a_fork_in_mid_run_disturbs_neither_side, .ranks = 3, .each_transport = true) {
  for (int round = 0; round < 6; round++) {
    verify(comm, CALL(ALL_REDUCE, 100003, .salt = round));
    if (round % ranks == rank) in_a_child(round % 2 ? become_ranks : load_data, comm);
  }
  verify_member(comm, rank, ranks);
}

static void* keep_forking(void* comm) {
  for (int round = 0; round < 20; round++) in_a_child(round % 2 ? become_ranks : load_data, comm);
  return NULL;
}

CASE(a_fork_may_come_while_another_thread_is_inside_the_library, .ranks = 2,
     .each_transport = true) {
  pthread_t thread;
  EQUAL(pthread_create(&thread, NULL, keep_forking, comm), 0);
  for (int round = 0; round < 60; round++) {
    ncclComm_t passing = join(NULL);
    verify(passing, CALL(ALL_REDUCE, 50021, .salt = round, .memory = round % 2));
    OK(ncclCommDestroy(passing));
  }
  EQUAL(pthread_join(thread, NULL), 0);
}

static long entries(const char* path) {
  DIR* folder = opendir(path);
  long count = 0;
  while (readdir(folder)) count++;
  closedir(folder);
  return count;
}

struct holdings {
  long descriptors, threads, mappings, heap_bytes;
};

static struct holdings holdings(void) {
  struct holdings now = {entries("/proc/self/fd"), entries("/proc/self/task"), 0, 0};
  FILE* maps = fopen("/proc/self/maps", "r");
  for (int c; (c = getc(maps)) != EOF;) now.mappings += c == '\n';
  fclose(maps);
#if __GLIBC_PREREQ(2, 33)
  struct mallinfo2 heap = mallinfo2();
#else
  struct mallinfo heap = mallinfo();
#endif
  now.heap_bytes = heap.uordblks + heap.hblkhd;
  return now;
}

static void create_use_and_end(int rounds) {
  for (int round = 0; round < rounds; round++) {
    ncclComm_t comm = join(NULL);
    verify(comm, CALL(ALL_REDUCE, round % 8 ? 9 : 40009, .salt = round, .memory = round % 3));
    bool aborts = round % 10 == 0;
    if (aborts) barrier();
    OK(aborts ? ncclCommAbort(comm) : ncclCommDestroy(comm));
  }
  barrier();
}

CASE(a_thousand_communicators_leave_nothing_behind, .ranks = 2, .bare = true,
     .each_transport = true) {
  create_use_and_end(100); /* fills the bounded list of used ids */
  struct holdings before = holdings(), after;
  create_use_and_end(1000);
  /* Connections close in the background. The allowances are for thread stacks that the C library
   * keeps, and for tables that have grown; the smallest allocation, leaked each round, is more. */
  for (int tries = 0; tries < 500; tries++, usleep(10000)) {
    after = holdings();
    if (after.descriptors <= before.descriptors && after.threads <= before.threads &&
        after.mappings <= before.mappings + 16 && after.heap_bytes < before.heap_bytes + 28000)
      return;
  }
  FAIL("descriptors %ld to %ld, threads %ld to %ld, mappings %ld to %ld, heap %ld to %ld bytes",
       before.descriptors, after.descriptors, before.threads, after.threads, before.mappings,
       after.mappings, before.heap_bytes, after.heap_bytes);
}
