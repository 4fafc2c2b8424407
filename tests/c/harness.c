/* Starts the ranks of one case.
 *
 *   cases --list
 *   cases NAME RANKS processes|threads|one-thread HOSTS
 *
 * Ranks are dealt in blocks to HOSTS pretended hosts. Each rank is a process, or each host is one
 * and runs its ranks as threads or from a single thread. */
#define _GNU_SOURCE
#include "harness.h"

#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

static struct test_case *cases, *running;
static int ranks, hosts;
static ncclUniqueId first_id;
static _Thread_local int rank = -1;
_Thread_local struct driven driven;

static struct {
  pthread_barrier_t barrier;
  ncclUniqueId id;
}* shared;

void enrol(struct test_case* test) {
  test->next = cases;
  cases = test;
}

void fail(const char* file, int line, const char* format, ...) {
  char message[2048];
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  fprintf(stderr, "FAILED on rank %d at %s:%d: %s\n", rank, file, line, message);
  _exit(1);
}

void expect(const char* file, int line, const char* call, ncclResult_t got, ncclResult_t wanted,
            const char* words) {
  if (got != wanted)
    fail(file, line, "%s gave %d, not %d; last error: %s", call, got, wanted,
         ncclGetLastError(NULL));
  if (words && !strcasestr(ncclGetLastError(NULL), words))
    fail(file, line, "after %s, \"%s\" is not in: %s", call, words, ncclGetLastError(NULL));
}

void barrier(void) { pthread_barrier_wait(&shared->barrier); }

ncclUniqueId share_id(ncclUniqueId id) {
  if (rank == 0) shared->id = id;
  barrier();
  id = shared->id;
  barrier();
  return id;
}

ncclUniqueId fresh_id(void) {
  ncclUniqueId id = {0};
  if (rank == 0) OK(ncclGetUniqueId(&id));
  return share_id(id);
}

ncclResult_t settle(ncclComm_t comm, ncclResult_t result) {
  while (result == ncclInProgress) {
    usleep(100);
    OK(ncclCommGetAsyncError(comm, &result));
  }
  return result;
}

ncclComm_t join(ncclConfig_t* config) {
  ncclComm_t comm = NULL;
  ncclResult_t result = ncclCommInitRankConfig(&comm, ranks, fresh_id(), rank, config);
  OK(settle(comm, result));
  return comm;
}

static int first_rank_on(int host) { return (host * ranks + hosts - 1) / hosts; }

/* Runs the case on `count` ranks from `first`, in this thread. */
static void drive(int first, int count, bool one_thread) {
  rank = first;
  driven.count = running->bare ? 0 : count;
  if (!running->bare && one_thread && hosts == 1) {
    OK(ncclCommInitAll(driven.comms, count, NULL));
  } else {
    if (one_thread) OK(ncclGroupStart());
    for (int i = 0; i < driven.count; i++)
      OK(ncclCommInitRank(&driven.comms[i], ranks, first_id, first + i));
    if (one_thread) OK(ncclGroupEnd());
  }
  running->body(rank, ranks, driven.comms[0]);
  for (int i = 0; i < driven.count && !running->ends_comm; i++)
    OK(ncclCommDestroy(driven.comms[i]));
}

static void* drive_one(void* own_rank) {
  drive((int)(intptr_t)own_rank, 1, false);
  return NULL;
}

static void run_process(int first, int count, const char* launch) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (hosts > 1) {
    char name[32];
    snprintf(name, sizeof name, "host-%d", first * hosts / ranks);
    setenv("NCCL_HOSTID", name, 1);
  }
  if (!strcmp(launch, "threads")) {
    pthread_t threads[MAX_RANKS];
    for (int i = 0; i < count; i++)
      EQUAL(pthread_create(&threads[i], NULL, drive_one, (void*)(intptr_t)(first + i)), 0);
    for (int i = 0; i < count; i++) EQUAL(pthread_join(threads[i], NULL), 0);
  } else {
    drive(first, count, !strcmp(launch, "one-thread"));
  }
  exit(0);
}

int main(int argc, char** argv) {
  if (argc == 2 && !strcmp(argv[1], "--list")) {
    for (struct test_case* test = cases; test; test = test->next)
      printf("%s %d%s%s\n", test->name, test->ranks, test->each_transport ? " each-transport" : "",
             test->slow ? " slow" : "");
    return 0;
  }
  if (argc != 5) FAIL("usage: cases NAME RANKS processes|threads|one-thread HOSTS");
  for (running = cases; running && strcmp(running->name, argv[1]);) running = running->next;
  if (!running) FAIL("no case is called %s", argv[1]);
  const char* launch = argv[3];
  ranks = atoi(argv[2]), hosts = atoi(argv[4]);
  CHECK(0 < hosts && hosts <= ranks && ranks <= MAX_RANKS);
  if (running->settings)
    for (char *rest = strdup(running->settings), *each; (each = strsep(&rest, " "));) putenv(each);

  shared = mmap(NULL, sizeof *shared, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  CHECK(shared != MAP_FAILED);
  pthread_barrierattr_t between_processes;
  pthread_barrierattr_init(&between_processes);
  pthread_barrierattr_setpshared(&between_processes, PTHREAD_PROCESS_SHARED);
  pthread_barrier_init(&shared->barrier, &between_processes, ranks);

  /* The id is made before the fork, as simple launchers do. */
  if (!running->bare) OK(ncclGetUniqueId(&first_id));
  bool process_each = !strcmp(launch, "processes");
  for (int i = 0; i < (process_each ? ranks : hosts); i++) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child) continue;
    if (process_each) run_process(i, 1, launch);
    run_process(first_rank_on(i), first_rank_on(i + 1) - first_rank_on(i), launch);
  }
  for (int status; wait(&status) > 0;) {
    if (WIFSIGNALED(status)) FAIL("a rank died: %s", strsignal(WTERMSIG(status)));
    if (status) return 1;
  }
  return 0;
}
