/* A whole network plugin in C, over Unix sockets: it reaches processes on the same host.
 * docs/plugins.md walks through it.
 *
 *     cc -O2 -shared -fPIC example.c -o libnccl-net-example-c.so
 *
 * A connection starts with the token. After that, a message is its length and then its bytes. */

#define _GNU_SOURCE
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "nccl_net_v12.h"

#define MAX_CALLERS 16

/* Anyone on the host can see the socket's name, but not the token. */
struct handle {
  char token[16], name[16];
};
_Static_assert(sizeof(struct handle) <= NCCL_NET_HANDLE_MAXSIZE, "the handle must fit");

struct listener {
  int fd;
  struct handle handle;
  int callers[MAX_CALLERS]; /* those that have said nothing yet, or -1 */
  unsigned arrivals;
};

struct request {
  struct comm *comm; /* NULL while the slot is free */
  char *data;
  size_t room, moved; /* `moved` counts the header too */
  uint64_t size;      /* the header */
};

struct comm {
  int fd, sends;
  unsigned posted;
  struct request requests[NCCL_NET_MAX_REQUESTS];
};

static ncclDebugLogger_t logger;

/* A call returns only a code, so the cause goes to the log. */
#define FAIL(code, ...) (logger(NCCL_LOG_WARN, NCCL_NET, __FILE__, __LINE__, __VA_ARGS__), code)

static ncclResult_t system_error(const char *doing, int fd_to_close) {
  int error = errno, lost = error == EPIPE || error == ECONNRESET || error == ECONNREFUSED;
  if (fd_to_close >= 0) close(fd_to_close);
  return FAIL(lost ? ncclRemoteError : ncclSystemError, "%s: %s", doing, strerror(error));
}

static int would_wait(void) { return errno == EAGAIN || errno == EINTR; }

static int open_socket(const struct handle *handle, struct sockaddr_un *address) {
  *address = (struct sockaddr_un){.sun_family = AF_UNIX};
  memcpy(address->sun_path + 1, handle->name, sizeof handle->name);
  return socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static ncclResult_t new_comm(int fd, int sends, void **out) {
  struct comm *comm = calloc(1, sizeof *comm);
  if (!comm) return system_error("calloc", fd);
  comm->fd = fd;
  comm->sends = sends;
  *out = comm;
  return ncclSuccess;
}

static ncclResult_t net_init(void **context, uint64_t id, ncclNetCommConfig_v12_t *config,
                             ncclDebugLogger_t log, ncclProfilerCallback_t profiler) {
  *context = NULL;
  logger = log;
  logger(NCCL_LOG_INFO, NCCL_NET, __FILE__, __LINE__, "ExampleC: using %d %s device", 1, "unix");
  return ncclSuccess;
}

static ncclResult_t net_finalize(void *context) { return ncclSuccess; }

static ncclResult_t net_devices(int *count) {
  *count = 1;
  return ncclSuccess;
}

static ncclResult_t net_properties(int device, ncclNetProperties_v12_t *properties) {
  *properties = (ncclNetProperties_v12_t){
      .name = "unix",
      .ptrSupport = NCCL_PTR_HOST,
      .speed = 10000,
      .maxComms = 65536,
      .maxRecvs = 1,
      .vProps = {.ndevs = 1, .devs = {device}},
      .maxP2pBytes = 1 << 30,
      .maxCollBytes = 1 << 30,
      .maxMultiRequestSize = 1,
      .railId = -1,
      .planeId = -1,
  };
  return ncclSuccess;
}

static ncclResult_t net_listen(void *context, int device, void *out_handle, void **out) {
  struct handle *handle = out_handle;
  struct sockaddr_un address;
  if (getrandom(handle, sizeof *handle, 0) < 0) return system_error("getrandom", -1);
  int fd = open_socket(handle, &address);
  if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof address) || listen(fd, SOMAXCONN))
    return system_error("listen", fd);

  struct listener *listener = malloc(sizeof *listener);
  if (!listener) return system_error("malloc", fd);
  *listener = (struct listener){.fd = fd, .handle = *handle};
  for (int i = 0; i < MAX_CALLERS; i++) listener->callers[i] = -1;
  *out = listener;
  return ncclSuccess;
}

/* Success with a NULL comm means "call again". */
static ncclResult_t net_connect(void *context, int device, void *their_handle, void **out,
                                ncclNetDeviceHandle_v12_t **offload) {
  const struct handle *handle = their_handle;
  struct sockaddr_un address;
  *out = NULL;
  int fd = open_socket(handle, &address);
  if (fd < 0) return system_error("socket", -1);
  if (!connect(fd, (struct sockaddr *)&address, sizeof address) &&
      send(fd, handle->token, sizeof handle->token, MSG_NOSIGNAL) == sizeof handle->token)
    return new_comm(fd, 1, out);
  if (!would_wait()) return system_error("connect", fd);
  close(fd);
  return ncclSuccess;
}

/* A silent stranger must not hold up our peer, so several callers are heard at once. */
static ncclResult_t net_accept(void *listen_comm, void **out, ncclNetDeviceHandle_v12_t **offload) {
  struct listener *listener = listen_comm;
  *out = NULL;
  int fd = accept4(listener->fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
  if (fd < 0 && !would_wait()) return system_error("accept", -1);
  if (fd >= 0) {
    int *oldest = &listener->callers[listener->arrivals++ % MAX_CALLERS];
    if (*oldest >= 0) close(*oldest);
    *oldest = fd;
  }
  for (int i = 0; i < MAX_CALLERS; i++) {
    char token[sizeof listener->handle.token];
    if ((fd = listener->callers[i]) < 0) continue;
    ssize_t count = recv(fd, token, sizeof token, 0);
    if (count < 0 && would_wait()) continue;
    listener->callers[i] = -1;
    if (count == sizeof token && !memcmp(token, listener->handle.token, sizeof token))
      return new_comm(fd, 0, out);
    close(fd);
  }
  return ncclSuccess;
}

static ncclResult_t net_register(void *comm, void *data, size_t size, int type, void **region) {
  *region = NULL;
  return type == NCCL_PTR_HOST ? ncclSuccess : FAIL(ncclInvalidArgument, "only host memory");
}

static ncclResult_t net_deregister(void *comm, void *region) { return ncclSuccess; }

/* Success with a NULL request means "not now". */
static ncclResult_t post(struct comm *comm, void *data, size_t size, void **out) {
  struct request *request = &comm->requests[comm->posted % NCCL_NET_MAX_REQUESTS];
  *out = NULL;
  if (request->comm) return ncclSuccess;
  *request = (struct request){.comm = comm, .data = data, .room = size, .size = size};
  comm->posted++;
  *out = request;
  return ncclSuccess;
}

static ncclResult_t net_isend(void *comm, void *data, size_t size, int tag, void *region,
                              void *event, void **request) {
  return post(comm, data, size, request);
}

static ncclResult_t net_irecv(void *comm, int count, void **data, size_t *sizes, int *tags,
                              void **regions, void **events, void **request) {
  if (count != 1) return FAIL(ncclInvalidArgument, "%d buffers in one receive", count);
  return post(comm, data[0], sizes[0], request);
}

static ncclResult_t net_iflush(void *comm, int count, void **data, int *sizes, void **regions,
                               void **request) {
  *request = NULL;
  return ncclSuccess;
}

/* Requests are tested in order, so this one is the oldest, and the socket is its own. */
static ncclResult_t net_test(void *oldest, int *done, int *sizes) {
  struct request *request = oldest;
  const size_t header = sizeof request->size;
  *done = 0;
  for (;;) {
    char *next;
    size_t left;
    if (request->moved < header) {
      next = (char *)&request->size + request->moved;
      left = header - request->moved;
    } else if (request->size > request->room) {
      return FAIL(ncclInvalidUsage, "%zu bytes came for a receive of %zu", (size_t)request->size,
                  request->room);
    } else if ((left = header + request->size - request->moved)) {
      next = request->data + (request->moved - header);
    } else {
      break;
    }
    int fd = request->comm->fd;
    ssize_t count =
        request->comm->sends ? send(fd, next, left, MSG_NOSIGNAL) : recv(fd, next, left, 0);
    if (count < 0) return would_wait() ? ncclSuccess : system_error("Unix socket", -1);
    if (count == 0) return FAIL(ncclRemoteError, "the peer has closed");
    request->moved += count;
  }
  *done = 1;
  if (sizes) sizes[0] = request->size;
  request->comm = NULL;
  return ncclSuccess;
}

static ncclResult_t net_close(void *comm) {
  close(((struct comm *)comm)->fd);
  free(comm);
  return ncclSuccess;
}

static ncclResult_t net_close_listen(void *listen_comm) {
  struct listener *listener = listen_comm;
  for (int i = 0; i < MAX_CALLERS; i++)
    if (listener->callers[i] >= 0) close(listener->callers[i]);
  close(listener->fd);
  free(listener);
  return ncclSuccess;
}

ncclNet_v12_t ncclNetPlugin_v12 = {
    .name = "ExampleC",
    .init = net_init,
    .devices = net_devices,
    .getProperties = net_properties,
    .listen = net_listen,
    .connect = net_connect,
    .accept = net_accept,
    .regMr = net_register,
    .deregMr = net_deregister,
    .isend = net_isend,
    .irecv = net_irecv,
    .iflush = net_iflush,
    .test = net_test,
    .closeSend = net_close,
    .closeRecv = net_close,
    .closeListen = net_close_listen,
    .finalize = net_finalize,
};
