/* The properties and the table of the ABI version V, from 6 to 12. */

#if V >= 7
#define FROM_7(...) __VA_ARGS__
#else
#define FROM_7(...)
#endif
#if V >= 10
#define FROM_10(...) __VA_ARGS__
#else
#define FROM_10(...)
#endif
#if V >= 11
#define FROM_11(...) __VA_ARGS__
#else
#define FROM_11(...)
#endif
#if V == 10
#define ONLY_10(...) __VA_ARGS__
#else
#define ONLY_10(...)
#endif

#if V >= 8
typedef size_t region_size_t;
#else
typedef int region_size_t;
#endif
#if V >= 9
typedef size_t message_size_t;
#else
typedef int message_size_t;
#endif

typedef ncclNetCommConfig_v12_t config_t;
typedef ncclNetDeviceHandle_v12_t offload_t;

typedef struct {
  char *name, *pciPath;
  uint64_t guid;
  int ptrSupport;
#if V >= 8
  int regIsGlobal;
#endif
#if V >= 9
  int forceFlush;
#endif
  int speed, port;
  float latency;
  int maxComms, maxRecvs;
  FROM_7(int netDeviceType, netDeviceVersion;)
#if V >= 9
  struct {
    int ndevs, devs[V >= 12 ? 8 : 4];
  } vProps;
  size_t maxP2pBytes, maxCollBytes;
#endif
  FROM_11(int maxMultiRequestSize;)
#if V >= 12
  int16_t railId, planeId;
#endif
} properties_t;

typedef struct {
  const char *name;
  ncclResult_t (*init)(FROM_11(void **, uint64_t, config_t *, )
                           ncclDebugLogger_t FROM_10(, ncclProfilerCallback_t));
  ncclResult_t (*devices)(int *);
  ncclResult_t (*getProperties)(int, properties_t *);
  ncclResult_t (*listen)(FROM_11(void *, ) int, void *, void **);
  ncclResult_t (*connect)(FROM_11(void *, ) int, ONLY_10(config_t *, ) void *,
                          void **FROM_7(, offload_t **));
  ncclResult_t (*accept)(void *, void **FROM_7(, offload_t **));
  ncclResult_t (*regMr)(void *, void *, region_size_t, int, void **);
  ncclResult_t (*regMrDmaBuf)(void *, void *, size_t, int, uint64_t, int, void **);
  ncclResult_t (*deregMr)(void *, void *);
  ncclResult_t (*isend)(void *, void *, message_size_t, int, void *, FROM_10(void *, ) void **);
  ncclResult_t (*irecv)(void *, int, void **, message_size_t *, int *, void **,
                        FROM_10(void **, ) void **);
  ncclResult_t (*iflush)(void *, int, void **, int *, void **, void **);
  ncclResult_t (*test)(void *, int *, int *);
  ncclResult_t (*closeSend)(void *), (*closeRecv)(void *), (*closeListen)(void *);
  FROM_7(void *getDeviceMr, *irecvConsumed;)
#if V >= 9
  void *makeVDevice;
#endif
  FROM_11(ncclResult_t (*finalize)(void *); void *setNetAttr;)
} table_t;
