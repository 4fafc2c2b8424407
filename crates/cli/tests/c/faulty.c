/* The example C plugin, with the fault that the variable FAULT names. */

#define _GNU_SOURCE
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

#define HAS(fault) (!strcmp(getenv("FAULT"), fault))
#define send(fd, data, size, flags) send(fd, data, size, HAS("sigpipe") ? 0 : flags)
#include "example.c"

static ncclResult_t faulty_test(void *oldest, int *done, int *sizes) {
  struct request *request = oldest;
  int receives = !request->comm->sends;
  if (HAS("crash") && request->room == 0) *(volatile char *)request->room = 0;
  if (HAS("sets protocol") && getenv("NCCL_PROTO")) abort();
  if (HAS("dead")) return FAIL(ncclSystemError, "the card is on fire");
  /* As if each message that is only a header, an acknowledgement, went to a closed socket. */
  if (HAS("signals") && !receives && request->size == 64 && fputs("raising SIGPIPE\n", stderr))
    raise(SIGPIPE);
  /* Every so often a message is lost, though its send succeeds, and the connection breaks. */
  static _Atomic unsigned sends;
  if (HAS("flaky") && !receives && !request->moved && ++sends % 29 == 0) {
    shutdown(request->comm->fd, SHUT_RDWR);
    request->moved = sizeof request->size + request->size;
  }
  ncclResult_t result = net_test(oldest, done, sizes);
  if (HAS("flipped bit") && *done && receives && request->size > 5000) request->data[5000] ^= 1;
  if (HAS("half a message") && result == ncclRemoteError && receives && request->moved) {
    *done = 1, sizes[0] = request->size, request->comm = NULL;
    return ncclSuccess;
  }
  return result;
}

static ncclResult_t faulty_devices(int *count) {
  if (HAS("sets protocol")) setenv("NCCL_PROTO", "simple", 0);
  return net_devices(count);
}

__attribute__((constructor)) static void plant(void) {
  ncclNetPlugin_v12.test = faulty_test;
  ncclNetPlugin_v12.devices = faulty_devices;
}
