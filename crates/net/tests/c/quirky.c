/* The example C plugin, wrapped to speak the ABI version V and to have the quirk named by QUIRK.
 * It aborts if the host breaks one of NCCL's rules. */

#define ncclNetPlugin_v12 example_table
#include "example.c"
#undef ncclNetPlugin_v12

#include <assert.h>
#include <poll.h>

#include "versions.h"

#define HAS(quirk) (!strcmp(QUIRK, quirk))
#define JOIN(a, b) a##b
#define SYMBOL(version) JOIN(ncclNetPlugin_v, version)
#define SAY(...) logger(NCCL_LOG_INFO, NCCL_NET, __FILE__, __LINE__, __VA_ARGS__)

table_t SYMBOL(V);
static int region_mark FROM_11(, context_mark);
#define REGION (HAS("null regions") ? NULL : (void *)&region_mark)

static ncclResult_t devices(int *count) {
  *count = !HAS("no device");
  return ncclSuccess;
}

static ncclResult_t properties(int device, properties_t *out) {
  *out = (properties_t){.ptrSupport = NCCL_PTR_HOST};
  if (HAS("bare properties")) return ncclSuccess;
  *out = (properties_t){
      .name = "quirk0", .pciPath = "/sys", .guid = 11, .ptrSupport = 7, .speed = 12, .port = 13,
      .latency = 14, .maxComms = 15, .maxRecvs = 1, FROM_7(.netDeviceType = HAS("offload"), )
#if V >= 8
      .regIsGlobal = 1,
#endif
#if V >= 9
      .forceFlush = 1, .vProps = {1, {0, -1, -1, -1}}, .maxP2pBytes = 3 << 20, .maxCollBytes = 16,
#endif
  };
  return ncclSuccess;
}

static ncclResult_t listen_on(FROM_11(void *context, ) int device, void *handle, void **out) {
  FROM_11(assert(context == &context_mark);)
  assert((uintptr_t)handle % 8 == 0);
  memset(handle, 0, NCCL_NET_HANDLE_MAXSIZE);
  return net_listen(NULL, device, handle, out);
}

static ncclResult_t connect_to(FROM_11(void *context, ) int device, ONLY_10(config_t *config, )
                                   void *handle, void **out FROM_7(, offload_t **offload)) {
  FROM_11(assert(context == &context_mark);)
  ONLY_10(assert(config->trafficClass == -1);)
  FROM_7(assert(*offload == NULL);)
  struct {
    struct handle handle;
    void *place;
    int calls;
  } *state = handle;
  if (HAS("state in handle")) {
    assert(!state->place || state->place == handle);
    state->place = handle;
    if (++state->calls < 4) return ncclSuccess;
  }
  return net_connect(NULL, device, handle, out, NULL);
}

static ncclResult_t accept_on(void *listener, void **out FROM_7(, offload_t **offload)) {
  ncclResult_t result;
  while (!(result = net_accept(listener, out, NULL)) && !*out && HAS("accept blocks"))
    poll(NULL, 0, 1);
  return result;
}

static ncclResult_t close_listen(void *listener) {
  ncclResult_t result = net_close_listen(listener);
  SAY("closed a listener");
  return result;
}

static ncclResult_t reg(void *comm, void *data, region_size_t size, int type, void **region) {
  assert(size > 0);
  *region = REGION;
  return ncclSuccess;
}

static ncclResult_t dereg(void *comm, void *region) {
  assert(region == REGION);
  return ncclSuccess;
}

static ncclResult_t start(struct comm *comm, void *data, size_t size, void *region, void **out) {
  static _Thread_local unsigned calls;
  assert(region == REGION && *out == NULL);
  if (HAS("not now") && ++calls % 3) return ncclSuccess;
  int busy = 0;
  for (int i = 0; i < NCCL_NET_MAX_REQUESTS; i++) busy += comm->requests[i].comm != NULL;
  if (HAS("fails when full") && busy >= 16) return FAIL(ncclInternalError, "out of requests");
  assert(!(HAS("one receive") && !comm->sends && busy));
  return post(comm, data, size, out);
}

static ncclResult_t isend(void *comm, void *data, message_size_t size, int tag, void *region,
                          FROM_10(void *event, ) void **request) {
  return start(comm, data, size, region, request);
}

static ncclResult_t irecv(void *comm, int count, void **data, message_size_t *sizes, int *tags,
                          void **regions, FROM_10(void **events, ) void **request) {
  assert(count == 1 FROM_10(&&events[0] == NULL));
  return start(comm, data[0], sizes[0], regions[0], request);
}

static ncclResult_t test(void *request, int *done, int *sizes) {
  assert(((struct request *)request)->comm);
  return net_test(request, done, HAS("no sizes") ? NULL : sizes);
}

FROM_11(static ncclResult_t finalize(void *context) {
  assert(context == &context_mark);
  SAY("finalized");
  return ncclSuccess;
})

static ncclResult_t init(FROM_11(void **context, uint64_t id, config_t *config, )
                             ncclDebugLogger_t log FROM_10(, ncclProfilerCallback_t profiler)) {
  FROM_11(*context = &context_mark; assert(config->trafficClass == -1);)
  FROM_10(assert(profiler);)
  logger = log;
  SAY("%s v%d, %.1f, %zu\n", "Quirky", V, 2.5, (size_t)1 << 40);
  if (HAS("init fails")) return FAIL(ncclSystemError, "no %s found", "fabric");

  /* Like NVIDIA's RDMA plugin, this fills in its table and its name only now. */
  SYMBOL(V) = (table_t){
      .name = HAS("one receive") ? "FastSocket" : "Quirky",
      .init = init, .devices = devices, .getProperties = properties,
      .listen = listen_on, .connect = connect_to, .accept = accept_on, .regMr = reg,
      .deregMr = dereg, .isend = isend, .irecv = irecv, .test = test, .closeSend = net_close,
      .closeRecv = net_close, .closeListen = close_listen, FROM_11(.finalize = finalize)
  };
  return ncclSuccess;
}

table_t SYMBOL(V) = {.name = "NotYetNamed", .init = init};
