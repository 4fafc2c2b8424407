/* What Ferrule's libnccl.so.2 adds to NCCL's API. A program that must also run on NVIDIA's library
 * looks these up with dlsym.
 *
 * SPDX-License-Identifier: Apache-2.0
 */
#ifndef FERRULE_H_
#define FERRULE_H_

#include "nccl.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Ferrule's own version, in static storage. ncclGetVersion gives that of the NCCL API. */
const char* ferruleGetVersionString(void);

/* Gives 1 if `comm` works on ordinary memory, and 0 if it works on a GPU's. */
ncclResult_t ferruleCommIsHost(ncclComm_t comm, int* isHost);

/* Writes the rank's last 256 calls, each channel's progress and whom it waits for: to
 * NCCL_DEBUG_FILE, or else to standard error. Any thread may call it, even while a call is stuck.
 * A signal handler may not: see FERRULE_DUMP_SIGNAL. */
ncclResult_t ferruleCommDump(ncclComm_t comm);

#ifdef __cplusplus
}
#endif

#endif
