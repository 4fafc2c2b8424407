/* The C API of NCCL 2.32, as Ferrule's libnccl.so.2 provides it.
 *
 * Names, numbers and layouts equal NVIDIA's, so a program built with either header runs on either
 * library. A rank is a GPU rank or a host rank. On a GPU rank, buffers are device memory and a call
 * is ordered on its stream. On a host rank, buffers are ordinary memory, the stream is ignored, and
 * the work is done when the call, or the outermost ncclGroupEnd, returns.
 *
 * SPDX-License-Identifier: Apache-2.0
 */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stddef.h>
#include <stdint.h>

/* Programs expect this header to bring in CUDA's runtime and its small floats. Host ranks need
 * neither, so without a toolkit the two handle types are declared as CUDA declares them. */
#ifdef __has_include
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#if __has_include(<cuda_fp16.h>)
#include <cuda_fp16.h>
#endif
#if __has_include(<cuda_bf16.h>)
#include <cuda_bf16.h>
#endif
#if defined(__cplusplus) && __has_include(<cuda_fp8.h>)
#include <cuda_fp8.h>
#endif
#endif
#endif
#ifndef CUDART_VERSION
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
#endif

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Version and errors ---------------------------------------------------------------------- */

#define NCCL_MAJOR 2
#define NCCL_MINOR 32
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 23207
/* Releases up to 2.8 gave the minor number one digit. */
#define NCCL_VERSION(major, minor, patch) \
  ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + (minor) * 100 + (patch))

typedef enum {
  ncclSuccess = 0,
  ncclUnhandledCudaError = 1, /* the CUDA driver refused something */
  ncclSystemError = 2,        /* the operating system or the network did */
  ncclInternalError = 3,      /* a fault in the library */
  ncclInvalidArgument = 4,    /* one argument is wrong; the call did nothing */
  ncclInvalidUsage = 5,       /* calls do not fit together, or a feature is unsupported */
  ncclRemoteError = 6,        /* another rank failed or went away */
  ncclInProgress = 7,         /* not an error: poll ncclCommGetAsyncError */
  ncclTimeout = 8,
  ncclNumResults = 9
} ncclResult_t;

typedef struct ncclComm* ncclComm_t;
#define NCCL_COMM_NULL NULL

/* Gives the library's NCCL_VERSION_CODE. */
ncclResult_t ncclGetVersion(int* version);

/* A few fixed words for a result code. */
const char* ncclGetErrorString(ncclResult_t result);

/* The whole message of the latest error. `comm` may be NULL. */
const char* ncclGetLastError(ncclComm_t comm);

/* Gives ncclInProgress while a non-blocking call runs, the error once `comm` has failed, and
 * otherwise ncclSuccess. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* asyncError);

#ifdef NCCL_OS_LINUX
/* Reads the logging settings again. NCCL is retiring this call. */
__attribute__((deprecated)) void ncclResetDebugInit(void);
__attribute__((deprecated)) void pncclResetDebugInit(void);
#else
#define ncclResetDebugInit()
#define pncclResetDebugInit()
#endif

/* ---- A communicator's configuration ---------------------------------------------------------- */

/* Structures that grow between releases open with their size, a magic number and the version.
 * Always start from the _INITIALIZER, which fills those and leaves the rest unset. */
#define NCCL_API_MAGIC 0xcafebeef
#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT -1.0f

#define NCCL_CTA_POLICY_DEFAULT 0x00
#define NCCL_CTA_POLICY_EFFICIENCY 0x01
#define NCCL_CTA_POLICY_ZERO 0x02

typedef enum {
  ncclHostCftDefault = NCCL_CONFIG_UNDEF_INT,
  ncclHostCftEnable = 1,
  ncclHostCftDisable = 2,
  ncclHostCftFallback = 3
} ncclHostCftMode_t;

typedef enum {
  ncclNvlsHostModeDefault = NCCL_CONFIG_UNDEF_INT,
  ncclNvlsHostModeEnable = 0,
  ncclNvlsHostModeDisableTransport = 1,
  ncclNvlsHostModeDisableSymmetricMultimem = 2,
  ncclNvlsHostModeDisable = INT_MAX
} ncclNvlsHostMode_t;

/* Fields without a comment tune NVIDIA's library; Ferrule accepts them. */
typedef struct ncclConfig_v23100 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int blocking; /* 0: calls may return ncclInProgress instead of waiting */
  int cgaClusterSize;
  int minCTAs;         /* the fewest channels to use */
  int maxCTAs;         /* the most */
  const char* netName; /* the network back end, as in NCCL_NET */
  int splitShare;
  int trafficClass;
  const char* commName; /* a name for messages */
  int collnetEnable;    /* as NCCL_COLLNET_ENABLE */
  int CTAPolicy;
  int shrinkShare;
  int nvlsCTAs;
  int nChannelsPerNetPeer;
  int nvlinkCentricSched;
  int graphUsageMode;
  int numRmaCtx;
  int maxP2pPeers;
  int graphStreamOrdering;
  int launchOrderImplicit;
  int numRmaSig;
  int rmaEagerInit;
  int hostCftMode;
  int nvlsHostMode;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                    \
  {                                                                                                \
    sizeof(ncclConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE,                                       \
    /* blocking to maxCTAs */ INT_MIN, INT_MIN, INT_MIN, INT_MIN,                                  \
    /* netName to commName */ NULL, INT_MIN, INT_MIN, NULL,                                        \
    /* collnetEnable to nvlsCTAs */ INT_MIN, INT_MIN, INT_MIN, INT_MIN,                            \
    /* nChannelsPerNetPeer to maxP2pPeers */ INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,          \
    /* graphStreamOrdering to nvlsHostMode */ INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN \
  }

/* ---- Making communicators -------------------------------------------------------------------- */

#define NCCL_UNIQUE_ID_BYTES 128
typedef struct {
  char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

/* Makes the id by which the ranks of one communicator find each other. One process calls this and
 * hands the id to all; it holds a secret, so keep it from others. */
ncclResult_t ncclGetUniqueId(ncclUniqueId* uniqueId);

/* Joins as `rank` of `nranks`, on the thread's current CUDA device, and waits for the others. A
 * thread that joins as several ranks does so inside one group. `config` may be NULL. */
ncclResult_t ncclCommInitRank(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int nranks, ncclUniqueId commId, int rank,
                                    ncclConfig_t* config);

/* The same with `nId` ids, which every rank lists in the same order. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t* newcomm, int nranks, int myrank, int nId,
                                      ncclUniqueId* commIds, ncclConfig_t* config);

/* Makes all `ndev` ranks in this process. Rank i goes to comm[i] and uses device devlist[i], or
 * device i if `devlist` is NULL. Ranks may share a device. */
ncclResult_t ncclCommInitAll(ncclComm_t* comm, int ndev, const int* devlist);

#define NCCL_SPLIT_NOCOLOR -1

/* Called by every rank: those of one `color` form a communicator, numbered by rising `key`, then by
 * old rank. NCCL_SPLIT_NOCOLOR gives NULL. With a NULL `config` the parent's applies. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* newcomm,
                           ncclConfig_t* config);

#define NCCL_SHRINK_DEFAULT 0x00
#define NCCL_SHRINK_ABORT 0x01 /* stop the parent's running operations first */

/* Called by the ranks that are not listed, which form a communicator and keep their order. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int* excludeRanksList, int excludeRanksCount,
                            ncclComm_t* newcomm, ncclConfig_t* config, int shrinkFlags);

/* Makes an id that serves one ncclCommGrow of `comm`. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId* uniqueId);

/* Forms a communicator of `nRanks` from the ranks of `comm` and newcomers.
 *
 *                           comm   uniqueId   rank
 *   the id's maker          own    the id     -1
 *   other present ranks     own    NULL       -1
 *   newcomers               NULL   the id     their new rank
 */
ncclResult_t ncclCommGrow(ncclComm_t comm, int nRanks, const ncclUniqueId* uniqueId, int rank,
                          ncclComm_t* newcomm, ncclConfig_t* config);

ncclResult_t ncclCommCount(const ncclComm_t comm, int* count);
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int* rank);

/* Gives the rank's CUDA device. A host rank gives -1, unless `devlist` named a number for it. */
ncclResult_t ncclCommCuDevice(const ncclComm_t comm, int* device);

/* ---- Pausing and ending communicators -------------------------------------------------------- */

/* Completes all started operations. Only ncclCommDestroy should follow. */
ncclResult_t ncclCommFinalize(ncclComm_t comm);

/* Both free the communicator, and accept NULL. Destroy lets started operations finish. Abort stops
 * them, and may be called while another thread waits in one. */
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);

#define NCCL_REVOKE_DEFAULT 0x00

/* Stops started operations and refuses new ones, but keeps the communicator, which can still be
 * split, shrunk or destroyed. */
ncclResult_t ncclCommRevoke(ncclComm_t comm, int revokeFlags);

#define NCCL_SUSPEND_MEM 0x01

/* Between these two calls the communicator takes no operations. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);

typedef enum {
  ncclStatGpuMemSuspend = 0,   /* GPU bytes that suspending gives back */
  ncclStatGpuMemSuspended = 1, /* 1 while suspended, else 0 */
  ncclStatGpuMemPersist = 2,   /* GPU bytes that it keeps */
  ncclStatGpuMemTotal = 3      /* both together */
} ncclCommMemStat_t;

ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t* value);

/* ---- Memory ---------------------------------------------------------------------------------- */

/* Memory that peers on this machine can map, and so read without a staging copy. */
ncclResult_t ncclMemAlloc(void** ptr, size_t size);
ncclResult_t ncclMemFree(void* ptr);

/* Offers a buffer for peers to read in place. It is a hint: memory that cannot be mapped registers
 * too. Deregister a buffer before freeing it. */
ncclResult_t ncclCommRegister(const ncclComm_t comm, void* buff, size_t size, void** handle);
ncclResult_t ncclCommDeregister(const ncclComm_t comm, void* handle);

typedef struct ncclWindow_vidmem* ncclWindow_t;

#define NCCL_WIN_DEFAULT 0x00
#define NCCL_WIN_COLL_SYMMETRIC 0x01
#define NCCL_WIN_STRICT_ORDERING 0x02
#define NCCL_WIN_GIN_ONLY 0x04
#define NCCL_WIN_CFT_COUNTED 0x08
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096

/* A window is a registration that every rank makes together. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void* buff, size_t size, ncclWindow_t* win,
                                    int winFlags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t win);

/* Gives the `buff` that the window was made from. */
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t win, void** outUserPtr);

/* ---- Types and operators --------------------------------------------------------------------- */

typedef enum {
  ncclInt8 = 0,
  ncclUint8 = 1,
  ncclInt32 = 2,
  ncclUint32 = 3,
  ncclInt64 = 4,
  ncclUint64 = 5,
  ncclFloat16 = 6,
  ncclFloat32 = 7,
  ncclFloat64 = 8,
  ncclBfloat16 = 9,
  ncclFloat8e4m3 = 10,
  ncclFloat8e5m2 = 11,
  ncclNumTypes = 12,
  ncclChar = ncclInt8,
  ncclInt = ncclInt32,
  ncclHalf = ncclFloat16,
  ncclFloat = ncclFloat32,
  ncclDouble = ncclFloat64
} ncclDataType_t;

/* Measures a small enum, so that ncclMaxRedOp does not widen ncclRedOp_t under -fshort-enums. */
typedef enum { ncclNumOps_dummy = 5 } ncclRedOp_dummy_t;

typedef enum {
  ncclSum = 0,
  ncclProd = 1,
  ncclMax = 2,
  ncclMin = 3,
  ncclAvg = 4,
  ncclNumOps = 5, /* created operators are numbered from here up to ncclMaxRedOp */
  ncclMaxRedOp = INT_MAX >> 8 * (sizeof(int) - sizeof(ncclRedOp_dummy_t))
} ncclRedOp_t;

typedef enum {
  ncclScalarDevice = 0,       /* in the rank's own kind of memory; read when a collective runs */
  ncclScalarHostImmediate = 1 /* in host memory; read once, when the operator is created */
} ncclScalarResidence_t;

/* Creates an operator that multiplies this rank's input by `*scalar`, then sums. It serves only
 * `comm` and `datatype`, and may be destroyed once the last call that names it has returned. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t datatype,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* ---- Collectives ----------------------------------------------------------------------------- */

/* Every rank makes the same calls in the same order. Counts are in elements. With N ranks, on rank
 * r, and c for the count:
 *
 *                   sendbuff      recvbuff      in place when
 *   AllReduce       c             c             sendbuff == recvbuff
 *   Broadcast       c, on root    c             sendbuff == recvbuff
 *   Reduce          c             c, on root    sendbuff == recvbuff
 *   AllGather       c             Nc            sendbuff == recvbuff + rc
 *   ReduceScatter   Nc            c             recvbuff == sendbuff + rc
 *   AlltoAll        Nc            Nc            sendbuff == recvbuff (NVIDIA's: never)
 *   Gather          c             Nc, on root   sendbuff == recvbuff + rc
 *   Scatter         Nc, on root   c             recvbuff == sendbuff + rc
 *
 * In a buffer of Nc, block i comes from or goes to rank i. A buffer marked "on root" may be NULL on
 * other ranks. Buffers must not overlap, other than in place. */
ncclResult_t ncclAllReduce(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                           cudaStream_t stream);
ncclResult_t ncclBroadcast(const void* sendbuff, void* recvbuff, size_t count,
                           ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduce(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAllGather(const void* sendbuff, void* recvbuff, size_t sendcount,
                           ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void* sendbuff, void* recvbuff, size_t recvcount,
                               ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                               cudaStream_t stream);
ncclResult_t ncclAlltoAll(const void* sendbuff, void* recvbuff, size_t count,
                          ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclGather(const void* sendbuff, void* recvbuff, size_t count, ncclDataType_t datatype,
                        int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclScatter(const void* sendbuff, void* recvbuff, size_t count,
                         ncclDataType_t datatype, int root, ncclComm_t comm, cudaStream_t stream);

/* ncclBroadcast in place, under its older name. */
ncclResult_t ncclBcast(void* buff, size_t count, ncclDataType_t datatype, int root, ncclComm_t comm,
                       cudaStream_t stream);

/* ---- Collectives with a configuration of their own ------------------------------------------- */

/* One of a list of options for some vendor's library. Ferrule defines none, and skips them all. */
typedef struct ncclConfigExt {
  struct ncclConfigExt* next;
  struct {
    int vendorId;
    int optionId;
  } key;
  union {
    int i;
    const char* s;
    void* raw;
  } val;
} ncclConfigExt_t;

/* Must be alike on all ranks. */
typedef struct ncclCollConfig_v23200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  ncclConfigExt_t* ext;
  int minCTAs;
  int maxCTAs;
  int nvlsCTAs;
  int cgaClusterSize;
  const char* algSelection; /* the algorithms allowed; NULL or "" for any */
  int forceAlgSelection;    /* 1: fail if none of them can serve the call */
  int CTAPolicy;
  uint64_t userProfilerTag;
  cudaEvent_t launchCompletionEvent;
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                                                      \
  {                                                                                      \
    sizeof(ncclCollConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE,                         \
    /* ext to cgaClusterSize */ NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN,                \
    /* algSelection to launchCompletionEvent */ NULL, 1, INT_MIN, 0, NULL                \
  }

/* With a NULL `config`, each is its plain form. */
ncclResult_t ncclAllReduceConfig(const void* sendbuff, void* recvbuff, size_t count,
                                 ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclBroadcastConfig(const void* sendbuff, void* recvbuff, size_t count,
                                 ncclDataType_t datatype, int root, ncclComm_t comm,
                                 cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclReduceConfig(const void* sendbuff, void* recvbuff, size_t count,
                              ncclDataType_t datatype, ncclRedOp_t op, int root, ncclComm_t comm,
                              cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclAllGatherConfig(const void* sendbuff, void* recvbuff, size_t sendcount,
                                 ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t* config);
ncclResult_t ncclReduceScatterConfig(const void* sendbuff, void* recvbuff, size_t recvcount,
                                     ncclDataType_t datatype, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclAlltoAllConfig(const void* sendbuff, void* recvbuff, size_t count,
                                ncclDataType_t datatype, ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t* config);
ncclResult_t ncclGatherConfig(const void* sendbuff, void* recvbuff, size_t count,
                              ncclDataType_t datatype, int root, ncclComm_t comm,
                              cudaStream_t stream, const ncclCollConfig_t* config);
ncclResult_t ncclScatterConfig(const void* sendbuff, void* recvbuff, size_t count,
                               ncclDataType_t datatype, int root, ncclComm_t comm,
                               cudaStream_t stream, const ncclCollConfig_t* config);

/* ---- Sends, receives and groups -------------------------------------------------------------- */

/* Between two ranks, sends meet receives in order, and each pair has the same size. Either may wait
 * for the other, so those that must advance together belong in one group. */
ncclResult_t ncclSend(const void* sendbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void* recvbuff, size_t count, ncclDataType_t datatype, int peer,
                      ncclComm_t comm, cudaStream_t stream);

/* A thread's calls between these two are only queued, and start together at the outermost end. This
 * is how one thread drives several ranks. A group holds operations or inits, not both. */
ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

typedef struct ncclSimInfo_v22200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  float estimatedTime; /* microseconds */
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER \
  { sizeof(ncclSimInfo_t), 0x74685283, NCCL_VERSION_CODE, NCCL_UNDEF_FLOAT }

/* Ends the group without running it, and estimates how long it would have taken. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t* simInfo);

/* ---- Reading settings ------------------------------------------------------------------------ */

typedef struct ncclParamHandle* ncclParamHandle_t;

/* Finds a setting by its name, such as "NCCL_BUFFSIZE". The handle needs no freeing. */
ncclResult_t ncclParamBind(ncclParamHandle_t* out, const char* key);

ncclResult_t ncclParamGetI8(ncclParamHandle_t h, int8_t* out);
ncclResult_t ncclParamGetI16(ncclParamHandle_t h, int16_t* out);
ncclResult_t ncclParamGetI32(ncclParamHandle_t h, int32_t* out);
ncclResult_t ncclParamGetI64(ncclParamHandle_t h, int64_t* out);
ncclResult_t ncclParamGetU8(ncclParamHandle_t h, uint8_t* out);
ncclResult_t ncclParamGetU16(ncclParamHandle_t h, uint16_t* out);
ncclResult_t ncclParamGetU32(ncclParamHandle_t h, uint32_t* out);
ncclResult_t ncclParamGetU64(ncclParamHandle_t h, uint64_t* out);

/* Copies the value's bytes into `out`, which has room for `maxLen`, and gives their number. */
ncclResult_t ncclParamGet(ncclParamHandle_t h, void* out, int maxLen, int* len);

/* What each of these three gives stays valid until the thread calls the same function again. */
ncclResult_t ncclParamGetStr(ncclParamHandle_t h, const char** out);
ncclResult_t ncclParamGetParameter(const char* key, const char** value, int* valueLen);
ncclResult_t ncclParamGetAllParameterKeys(const char*** table, int* tableLen);

/* Logs every setting with its value. */
void ncclParamDumpAll(void);

/* ---- Unsupported: these return ncclInvalidUsage ---------------------------------------------- */

typedef struct {
  int opCnt;
  int peer;
  int sigIdx;
  int ctx;
} ncclWaitSignalDesc_t;

ncclResult_t ncclPutSignal(const void* localbuff, size_t count, ncclDataType_t datatype, int peer,
                           ncclWindow_t peerWin, size_t peerWinOffset, int sigIdx, int ctx,
                           unsigned int flags, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclSignal(int peer, int sigIdx, int ctx, unsigned int flags, ncclComm_t comm,
                        cudaStream_t stream);
ncclResult_t ncclWaitSignal(int nDesc, ncclWaitSignalDesc_t* signalDescs, ncclComm_t comm,
                            cudaStream_t stream);

typedef enum { NCCL_ENCRYPTION_MODE_NONE = 0, NCCL_ENCRYPTION_MODE_PSK = 1 } ncclEncryptionMode_t;

typedef struct ncclEncryptionConfig_v23200 {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int mode;
  const char* psk;
} ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER                             \
  {                                                                    \
    sizeof(ncclEncryptionConfig_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, \
    NCCL_ENCRYPTION_MODE_NONE, NULL                                    \
  }

/* Succeeds only for NCCL_ENCRYPTION_MODE_NONE. */
ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t* config);

/* ---- Profiling twins ------------------------------------------------------------------------- */

/* Each function is also exported with a leading "p", so that a tool can define ncclSend itself and
 * reach the library through pncclSend. */
#define NCCL_TWIN_(name) extern __typeof__(nccl##name) pnccl##name;
NCCL_TWIN_(AllGather) NCCL_TWIN_(AllGatherConfig) NCCL_TWIN_(AllReduce) NCCL_TWIN_(AllReduceConfig)
NCCL_TWIN_(AlltoAll) NCCL_TWIN_(AlltoAllConfig) NCCL_TWIN_(Bcast) NCCL_TWIN_(Broadcast)
NCCL_TWIN_(BroadcastConfig) NCCL_TWIN_(CommAbort) NCCL_TWIN_(CommCount) NCCL_TWIN_(CommCuDevice)
NCCL_TWIN_(CommDeregister) NCCL_TWIN_(CommDestroy) NCCL_TWIN_(CommFinalize)
NCCL_TWIN_(CommGetAsyncError) NCCL_TWIN_(CommGetUniqueId) NCCL_TWIN_(CommGrow)
NCCL_TWIN_(CommInitAll) NCCL_TWIN_(CommInitRank) NCCL_TWIN_(CommInitRankConfig)
NCCL_TWIN_(CommInitRankScalable) NCCL_TWIN_(CommMemStats) NCCL_TWIN_(CommRegister)
NCCL_TWIN_(CommResume) NCCL_TWIN_(CommRevoke) NCCL_TWIN_(CommShrink) NCCL_TWIN_(CommSplit)
NCCL_TWIN_(CommSuspend) NCCL_TWIN_(CommUserRank) NCCL_TWIN_(CommWindowDeregister)
NCCL_TWIN_(CommWindowRegister) NCCL_TWIN_(Gather) NCCL_TWIN_(GatherConfig)
NCCL_TWIN_(GetErrorString) NCCL_TWIN_(GetLastError) NCCL_TWIN_(GetUniqueId) NCCL_TWIN_(GetVersion)
NCCL_TWIN_(GroupEnd) NCCL_TWIN_(GroupSimulateEnd) NCCL_TWIN_(GroupStart) NCCL_TWIN_(MemAlloc)
NCCL_TWIN_(MemFree) NCCL_TWIN_(ParamBind) NCCL_TWIN_(ParamDumpAll) NCCL_TWIN_(ParamGet)
NCCL_TWIN_(ParamGetAllParameterKeys) NCCL_TWIN_(ParamGetI16) NCCL_TWIN_(ParamGetI32)
NCCL_TWIN_(ParamGetI64) NCCL_TWIN_(ParamGetI8) NCCL_TWIN_(ParamGetParameter) NCCL_TWIN_(ParamGetStr)
NCCL_TWIN_(ParamGetU16) NCCL_TWIN_(ParamGetU32) NCCL_TWIN_(ParamGetU64) NCCL_TWIN_(ParamGetU8)
NCCL_TWIN_(PutSignal) NCCL_TWIN_(Recv) NCCL_TWIN_(RedOpCreatePreMulSum) NCCL_TWIN_(RedOpDestroy)
NCCL_TWIN_(Reduce) NCCL_TWIN_(ReduceConfig) NCCL_TWIN_(ReduceScatter)
NCCL_TWIN_(ReduceScatterConfig) NCCL_TWIN_(Scatter) NCCL_TWIN_(ScatterConfig) NCCL_TWIN_(Send)
NCCL_TWIN_(SetEncryption) NCCL_TWIN_(Signal) NCCL_TWIN_(WaitSignal) NCCL_TWIN_(WinGetUserPtr)
#undef NCCL_TWIN_

#ifdef __cplusplus
}
#endif

#endif
