/* ncclCommQueryProperties, the one call of NVIDIA's nccl_device.h that Ferrule supports. It stands
 * apart so that our nccl.h declares exactly what NVIDIA's does. Include this or nccl_device.h, not
 * both.
 *
 * SPDX-License-Identifier: Apache-2.0
 */
#ifndef NCCL_PROPERTIES_H_
#define NCCL_PROPERTIES_H_

#include <nccl.h>
#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The fields from deviceApiSupport on, but for commHash, describe the device-side API. */
typedef struct ncclCommProperties {
  size_t size;
  unsigned int magic;
  unsigned int version;
  int rank;
  int nRanks;
  int cudaDev;
  int nvmlDev;
  bool deviceApiSupport;
  bool multimemSupport;
  unsigned int ginType;
  int nLsaTeams;
  bool hostRmaSupport;
  unsigned int railedGinType;
  uint64_t commHash; /* the same on all ranks of a communicator */
  int ginMinStride;
  unsigned int ginConnectionType;
  bool ginSupport[64];
  size_t devCommRuntimeVersionSize;
  bool cftSupport;
  bool cftMulticastSupport;
  bool cftCountedSupport;
} ncclCommProperties_t;

#define NCCL_COMM_PROPERTIES_INITIALIZER                                                    \
  {                                                                                         \
    sizeof(ncclCommProperties_t), NCCL_API_MAGIC, NCCL_VERSION_CODE, 0, 0, 0, 0, 0, 0, 0, 0, \
    0, 0, 0, 0, 0, {0}, 0, 0, 0, 0                                                          \
  }

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t* props);
ncclResult_t pncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t* props);

#ifdef __cplusplus
}
#endif

#endif
