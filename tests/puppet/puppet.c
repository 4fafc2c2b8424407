/* One rank that does as it is told, so that a test can stage any fault between real processes.
 *
 * It reads commands, one a line, and answers each with "CODE TEXT": an ncclResult_t, and the last
 * error or the value asked for. A command after "& " runs on a thread of its own, and its answer
 * starts with "& " too. All that the library prints goes to standard error.
 *
 * PUPPET_GPU=N puts its buffers on that GPU; PUPPET_MAPPED=1 takes them from ncclMemAlloc. Every
 * call that succeeds on int32 has its result checked, and a wrong one is answered with WRONG. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <ferrule.h>
#include <pthread.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

enum { WRONG = 99, CAPACITY = 1 << 20, DESCRIPTORS = 256 };

static int answers, rank, ranks, calls;
static ncclComm_t comm;
static int *input, *output, *copy;
static void* stream;
static _Thread_local char text[512];

#define MUST(condition) \
  ((condition) ? (void)0 : (fprintf(stderr, "puppet: %s is false\n", #condition), _exit(90)))

static void* driver;
#define CUDA(name, ...) ((int (*)())dlsym(driver, #name))(__VA_ARGS__)
static void* context;

static void allocate(void) {
  const size_t bytes = CAPACITY * sizeof(int);
  copy = malloc(bytes);
  if (getenv("PUPPET_GPU")) {
    MUST(driver = dlopen("libcuda.so.1", RTLD_NOW));
    MUST(!CUDA(cuInit, 0) && !CUDA(cuDevicePrimaryCtxRetain, &context, atoi(getenv("PUPPET_GPU"))));
    MUST(!CUDA(cuCtxSetCurrent, context) && !CUDA(cuStreamCreate, &stream, 1 /* non-blocking */));
    MUST(!CUDA(cuMemAlloc_v2, &input, bytes) && !CUDA(cuMemAlloc_v2, &output, bytes));
  } else if (getenv("PUPPET_MAPPED")) {
    MUST(!ncclMemAlloc((void**)&input, bytes) && !ncclMemAlloc((void**)&output, bytes));
  } else {
    input = malloc(bytes), output = malloc(bytes);
  }
}

static int value(int of_rank, long index, int salt) { return (index + salt) % 997 * (of_rank + 1); }

static void fill(long count, int salt) {
  for (long i = 0; i < count; i++) copy[i] = value(rank, i, salt);
  if (!driver) memcpy(input, copy, count * sizeof(int));
  else MUST(!CUDA(cuMemcpyHtoD_v2, input, copy, count * sizeof(int)) && !CUDA(cuStreamSynchronize, NULL));
}

static ncclResult_t status(void) {
  ncclResult_t state, asked = ncclCommGetAsyncError(comm, &state);
  return asked ? asked : state;
}

/* Waits for a call to end. On a GPU, one that has failed never does. */
static ncclResult_t finish(ncclResult_t result) {
  while (result == ncclInProgress) usleep(500), result = status();
  for (bool is_over = !driver; !result && !is_over;) {
    is_over = !CUDA(cuStreamQuery, stream);
    result = status();
    if (!is_over) usleep(500);
  }
  return result;
}

/* NAME COUNT [ROOT or PEER], and for an all-reduce [float] or [max]. */
static int call(const char* name, long count, const char* extra) {
  const bool is_transfer = !strcmp(name, "send") || !strcmp(name, "recv");
  const int other = atoi(extra), salt = is_transfer ? 0 : calls++;
  const ncclDataType_t type = strcmp(extra, "float") ? ncclInt32 : ncclFloat32;
  const ncclRedOp_t op = strcmp(extra, "max") ? ncclSum : ncclMax;
  /* The output holds `blocks` times `count` values: those of rank `from` on, or else the sum. */
  int blocks = 1, from = -1;
  ncclResult_t result;
  fill(count, salt);
  if (!strcmp(name, "allreduce")) {
    result = ncclAllReduce(input, output, count, type, op, comm, stream);
    blocks = type == ncclInt32, from = op == ncclMax ? ranks - 1 : -1;
  } else if (!strcmp(name, "allgather")) {
    result = ncclAllGather(input, output, count, type, comm, stream), blocks = ranks, from = 0;
  } else if (!strcmp(name, "broadcast")) {
    result = ncclBroadcast(input, output, count, type, other, comm, stream), from = other;
  } else if (!strcmp(name, "reduce")) {
    result = ncclReduce(input, output, count, type, op, other, comm, stream), blocks = rank == other;
  } else if (!strcmp(name, "send")) {
    result = ncclSend(input, count, type, other, comm, stream), blocks = 0;
  } else {
    MUST(!strcmp(name, "recv"));
    result = ncclRecv(output, count, type, other, comm, stream), from = other;
  }
  if ((result = finish(result)) || !blocks) return result;
  if (driver) MUST(!CUDA(cuMemcpyDtoH_v2, copy, output, blocks * count * sizeof(int)));
  const int* got = driver ? copy : output;
  for (long i = 0; i < blocks * count; i++) {
    int wanted = from >= 0 ? value(from + i / count, i % count, salt)
                           : value(0, i, salt) * ranks * (ranks + 1) / 2;
    if (got[i] != wanted) return sprintf(text, "%s: [%ld] is %d, not %d", name, i, got[i], wanted), WRONG;
  }
  return ncclSuccess;
}

/* `rounds` calls of many kinds and sizes, or up to the first that fails. */
static int work(long rounds) {
  const long sizes[] = {1, 300, 5000, driver ? 20000 : 200000};
  int result = ncclSuccess;
  for (long round = 0; round < rounds && !result; round++) {
    const char* names[] = {"allreduce", "allgather", "allreduce", "broadcast", "reduce"};
    char root[16];
    sprintf(root, "%d", calls % ranks);
    result = call(names[calls % 5], sizes[calls % 4], root);
  }
  return result;
}

static ncclResult_t init(const char* hex, bool blocking) {
  ncclUniqueId id;
  for (int i = 0; i < sizeof id; i++) sscanf(hex + 2 * i, "%2hhx", &id.internal[i]);
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = blocking, calls = 0;
  return ncclCommInitRankConfig(&comm, ranks, id, rank, &config);
}

static ncclResult_t shrink(int dead) {
  ncclComm_t smaller;
  ncclResult_t result = ncclCommShrink(comm, &dead, 1, &smaller, NULL, NCCL_SHRINK_ABORT);
  if (result || (result = ncclCommAbort(comm))) return result;
  comm = smaller, rank -= rank > dead, ranks--, calls = 0;
  return ncclSuccess;
}

/* The child ends what it has inherited and exits. With a group open, it makes calls of its own. */
static int fork_child(bool in_group) {
  if (in_group) MUST(!ncclGroupStart() && !ncclAllReduce(input, output, 9, ncclInt32, ncclSum, comm, stream));
  pid_t child = fork();
  if (!child) {
    MUST(!ncclCommDestroy(comm));
    if (in_group) {
      setenv("FERRULE_DEVICE", "host", 1);
      driver = NULL, input = malloc(64), output = calloc(64, 1), rank = 0, ranks = 1;
      MUST(!ncclCommInitAll(&comm, 1, NULL) && !call("allreduce", 9, ""));
      MUST(ncclGroupEnd() == ncclInvalidUsage);
    }
    exit(0);
  }
  int outcome;
  MUST(TEMP_FAILURE_RETRY(waitpid(child, &outcome, 0)) == child && outcome == 0);
  return in_group ? finish(ncclGroupEnd()) : ncclSuccess;
}

static volatile sig_atomic_t signals;
static void count_signal(int number) { signals++; }

/* Counts this signal from now on. System calls that it interrupts are not restarted. */
static void catch(int number) { sigaction(number, &(struct sigaction){.sa_handler = count_signal}, NULL); }

/* Opens descriptors until only `spare` more can be. The library lifts a soft limit. */
static void hog_descriptors(int spare) {
  MUST(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){DESCRIPTORS, DESCRIPTORS}));
  int held[DESCRIPTORS], count = 0;
  while ((held[count] = open("/dev/null", O_RDONLY)) >= 0) count++;
  while (spare--) close(held[--count]);
}

static void limit_memory(long spare_kib) {
  long pages;
  FILE* statm = fopen("/proc/self/statm", "r");
  MUST(fscanf(statm, "%ld", &pages) == 1);
  fclose(statm);
  rlim_t limit = pages * getpagesize() + spare_kib * 1024;
  MUST(!setrlimit(RLIMIT_AS, &(struct rlimit){limit, limit}));
}

static int obey(const char* line) {
  char name[32] = "", first[2 * sizeof(ncclUniqueId) + 1] = "", second[256] = "", third[32] = "";
  sscanf(line, "%31s %256s %255s %31s", name, first, second, third);
  const long number = atol(first);
#define ON(command) if (!strcmp(name, command))
  ON("id") {
    ncclUniqueId id;
    ncclResult_t result = ncclGetUniqueId(&id);
    for (int i = 0; i < sizeof id && !result; i++) sprintf(text + 2 * i, "%02hhx", id.internal[i]);
    return result;
  }
  ON("init") return rank = atoi(second), ranks = atoi(third), init(first, true);
  ON("start-init") return rank = atoi(second), ranks = atoi(third), init(first, false);
  ON("work") return work(number);
  ON("status") return status();
  ON("await-error") {
    while (!status()) usleep(1000);
    return status();
  }
  ON("is-held") return sprintf(text, "%d", driver && CUDA(cuStreamQuery, stream)), 0;
  ON("drain") return driver ? CUDA(cuStreamSynchronize, stream) : 0;
  ON("split") return ncclCommSplit(comm, 0, 0, &(ncclComm_t){0}, NULL);
  ON("shrink") return shrink(number);
  ON("revoke") return ncclCommRevoke(comm, 0);
  ON("abort") return ncclCommAbort(comm);
  ON("destroy") return ncclCommDestroy(comm);
  ON("dump") return ferruleCommDump(comm);
  ON("exit") _exit(0);
  ON("fork") return fork_child(false);
  ON("fork-in-group") return fork_child(true);
  ON("setenv") return setenv(first, second, 1);
  ON("catch") return catch(number), 0;
  ON("interrupt-every") {
    struct timeval period = {.tv_usec = number};
    return catch(SIGALRM), setitimer(ITIMER_REAL, &(struct itimerval){period, period}, NULL);
  }
  ON("signals") return sprintf(text, "%d", signals), 0;
  ON("hog-descriptors") return hog_descriptors(number), 0;
  ON("limit-memory") return limit_memory(number), 0;
  return call(name, number, second);
}

static void* answer(void* line) {
  const int mark = *(char*)line == '&' ? 2 : 0;
  if (driver) MUST(!CUDA(cuCtxSetCurrent, context));
  text[0] = 0;
  int result = obey((char*)line + mark);
  char whole[4096];
  const char* words = result && result != WRONG ? ncclGetLastError(NULL) : text;
  int length = snprintf(whole, sizeof whole, "%.*s%d %.4000s\n", mark, (char*)line, result, words);
  MUST(write(answers, whole, length) == length);
  free(line);
  return NULL;
}

int main(void) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  answers = dup(1), dup2(2, 1);
  allocate();
  for (char line[1024]; !feof(stdin);) {
    /* A signal may interrupt the wait, but never splits a line. */
    if (!fgets(line, sizeof line, stdin)) continue;
    pthread_t thread;
    if (line[0] != '&') answer(strdup(line));
    else MUST(!pthread_create(&thread, NULL, answer, strdup(line)) && !pthread_detach(thread));
  }
  return 0;
}
