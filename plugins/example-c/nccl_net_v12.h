/* Version 12 of NCCL's network plugin ABI: as much as a plugin for host memory needs. */

#ifndef EXAMPLE_NCCL_NET_V12_H
#define EXAMPLE_NCCL_NET_V12_H

#include <stddef.h>
#include <stdint.h>

typedef enum {
  ncclSuccess = 0,
  ncclSystemError = 2,
  ncclInternalError = 3,
  ncclInvalidArgument = 4,
  ncclInvalidUsage = 5,
  ncclRemoteError = 6,
} ncclResult_t;

typedef enum { NCCL_LOG_WARN = 2, NCCL_LOG_INFO = 3 } ncclDebugLogLevel;

enum {
  NCCL_NET = 0x10, /* the logger's subsystem */
  NCCL_PTR_HOST = 1,
  NCCL_NET_HANDLE_MAXSIZE = 128,
  NCCL_NET_MAX_REQUESTS = 32,
};

typedef void (*ncclDebugLogger_t)(ncclDebugLogLevel level, unsigned long subsystems,
                                  const char *file, int line, const char *format, ...);
typedef ncclResult_t (*ncclProfilerCallback_t)(void **event, int type, void *parent,
                                               int64_t plugin, void *data);

/* Used only by plugins with code of their own on the GPU. */
typedef struct ncclNetDeviceHandle ncclNetDeviceHandle_v12_t;
typedef struct ncclNetAttr ncclNetAttr_v12_t;

typedef struct {
  int trafficClass;
} ncclNetCommConfig_v12_t;

typedef struct {
  int ndevs;
  int devs[8];
} ncclNetVDeviceProps_v12_t;

typedef struct {
  char *name;
  char *pciPath;
  uint64_t guid;
  int ptrSupport;
  int regIsGlobal;
  int forceFlush;
  int speed; /* Mb/s */
  int port;
  float latency; /* microseconds */
  int maxComms;
  int maxRecvs;
  int netDeviceType;
  int netDeviceVersion;
  ncclNetVDeviceProps_v12_t vProps;
  size_t maxP2pBytes;
  size_t maxCollBytes;
  int maxMultiRequestSize;
  int16_t railId;
  int16_t planeId;
} ncclNetProperties_v12_t;

typedef struct {
  const char *name;
  ncclResult_t (*init)(void **context, uint64_t commId, ncclNetCommConfig_v12_t *config,
                       ncclDebugLogger_t logger, ncclProfilerCallback_t profiler);
  ncclResult_t (*devices)(int *count);
  ncclResult_t (*getProperties)(int device, ncclNetProperties_v12_t *properties);
  ncclResult_t (*listen)(void *context, int device, void *handle, void **listenComm);
  ncclResult_t (*connect)(void *context, int device, void *handle, void **sendComm,
                          ncclNetDeviceHandle_v12_t **offload);
  ncclResult_t (*accept)(void *listenComm, void **recvComm, ncclNetDeviceHandle_v12_t **offload);
  ncclResult_t (*regMr)(void *comm, void *data, size_t size, int type, void **region);
  ncclResult_t (*regMrDmaBuf)(void *comm, void *data, size_t size, int type, uint64_t offset,
                              int fd, void **region);
  ncclResult_t (*deregMr)(void *comm, void *region);
  ncclResult_t (*isend)(void *sendComm, void *data, size_t size, int tag, void *region,
                        void *event, void **request);
  ncclResult_t (*irecv)(void *recvComm, int count, void **data, size_t *sizes, int *tags,
                        void **regions, void **events, void **request);
  ncclResult_t (*iflush)(void *recvComm, int count, void **data, int *sizes, void **regions,
                         void **request);
  ncclResult_t (*test)(void *request, int *done, int *sizes);
  ncclResult_t (*closeSend)(void *sendComm);
  ncclResult_t (*closeRecv)(void *recvComm);
  ncclResult_t (*closeListen)(void *listenComm);
  ncclResult_t (*getDeviceMr)(void *comm, void *region, void **deviceRegion);
  ncclResult_t (*irecvConsumed)(void *recvComm, int count, void *request);
  ncclResult_t (*makeVDevice)(int *device, ncclNetVDeviceProps_v12_t *members);
  ncclResult_t (*finalize)(void *context);
  ncclResult_t (*setNetAttr)(void *context, ncclNetAttr_v12_t *attributes);
} ncclNet_v12_t;

#endif
