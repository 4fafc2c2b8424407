/* No library: the least that any must do for two ranks, and no arithmetic.
 *
 * In shared memory, each rank copies as many bytes as its larger buffer holds within its own
 * memory, and learns that the other has arrived. Over TCP (-DOVER_TCP), it sends and receives the
 * bytes that must cross, polling without a pause. */
#define _GNU_SOURCE
#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include "library.h"

const bool computes = false;

static struct {
  _Alignas(128) atomic_ulong arrivals;
  double values[2];
}* seats;
static unsigned long meetings;

/* Hands `value` to the other rank, in one move of a cache line each way. */
static double meet(double value) {
  unsigned long turn = ++meetings;
  seats[rank].values[turn % 2] = value;
  atomic_store_explicit(&seats[rank].arrivals, turn, memory_order_release);
  while (atomic_load_explicit(&seats[!rank].arrivals, memory_order_acquire) < turn) {
  }
  return seats[!rank].values[turn % 2];
}

#ifdef OVER_TCP
static int ends[2];

static void wire(void) {
  struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  struct sockaddr* any = (struct sockaddr*)&address;
  int listener = socket(AF_INET, SOCK_STREAM, 0);
  ends[0] = socket(AF_INET, SOCK_STREAM, 0);
  if (bind(listener, any, sizeof address) || listen(listener, 1) ||
      getsockname(listener, any, &(socklen_t){sizeof address}) ||
      connect(ends[0], any, sizeof address) || (ends[1] = accept(listener, NULL, NULL)) < 0)
    die("connecting", strerror(errno));
  for (int i = 0; i < 2; i++) setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
}

static size_t moved(ssize_t result) {
  if (result < 0 && errno != EAGAIN) die("exchanging", strerror(errno));
  return result < 0 ? 0 : result;
}

void call(void* in, void* out, size_t count) {
  size_t bytes = count * sizeof(float);
  bool only_receives = collective == (rank ? BROADCAST : REDUCE);
  bool only_sends = collective == (rank ? REDUCE : BROADCAST);
  for (size_t sent = only_receives * bytes, got = only_sends * bytes; sent + got < 2 * bytes;) {
    if (sent < bytes) sent += moved(send(ends[rank], (char*)in + sent, bytes - sent, MSG_DONTWAIT));
    if (got < bytes) got += moved(recv(ends[rank], (char*)out + got, bytes - got, MSG_DONTWAIT));
  }
}
#else
static void wire(void) {}

void call(void* in, void* out, size_t count) {
  size_t bytes = count * sizeof(float);
  /* Where data flows one way, no rank need wait for the other, and both can share the copying. */
  if (collective == BROADCAST || collective == REDUCE) return (void)memcpy(out, in, bytes / 2);
  for (int block = 0; block < (collective == ALL_REDUCE ? 1 : ranks); block++)
    memcpy((char*)out + block % output_blocks() * bytes, (char*)in + block % input_blocks() * bytes,
           bytes);
  meet(0);
}
#endif

void start(void) {
  if (ranks != 2) die("the floor", "it is known only for two ranks");
  seats = mmap(NULL, 2 * sizeof *seats, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (seats == MAP_FAILED) die("start", strerror(errno));
  wire();
  fork_ranks();
  pin();
}

int finish(void) { return 0; }

void* allocate(size_t bytes) { return aligned_alloc(4096, bytes); }

double largest(double value) {
  double theirs = meet(value);
  return value > theirs ? value : theirs;
}
