/* What Ferrule cannot do, it refuses by name. Each refusal is printed, for the comparison with the
 * manual's table. */
#include "model.h"

/* The host half of the device-side API. Pointers to its structures are left untyped. */
typedef struct {
  int nRanks, rank, stride;
} team_t;
typedef struct {
  void* base;
} multimem_t;

ncclResult_t ncclDevCommCreate(ncclComm_t, const void*, void*);
ncclResult_t ncclDevCommDestroy(ncclComm_t, const void*);
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t, size_t, void*);
ncclResult_t ncclGetMultimemDevicePointer(ncclWindow_t, size_t, multimem_t, void*);
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t, size_t, int, void*);
ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t, size_t, int, void*);
ncclResult_t ncclGetMultimemDeviceLeInfo(ncclWindow_t, size_t, void*, void*);
ncclResult_t ncclGetCftDeviceLeInfo(ncclWindow_t, size_t, int, team_t, void*, void*);
ncclResult_t ncclGetPeerDeviceLeInfo(ncclWindow_t, size_t, int, void*, void*);
ncclResult_t ncclLsaBarrierCreateRequirement(team_t, int, void*, void*);
ncclResult_t ncclGinBarrierCreateRequirement(ncclComm_t, team_t, int, void*, void*);
ncclResult_t ncclGinOutboxCreateRequirement(int, int, void*, void*);
ncclResult_t ncclGinInboxA2ACreateRequirement(team_t, int, int, void*, void*);
ncclResult_t ncclLLA2ACreateRequirement(int, int, void*, void*);
team_t ncclTeamWorld(ncclComm_t), ncclTeamLsa(ncclComm_t), ncclTeamRail(ncclComm_t);
team_t ncclTeamCft(ncclComm_t, int), ncclTeamCftMultimem(ncclComm_t);
int ncclTeamRankToWorld(ncclComm_t, team_t, int), ncclTeamRankToLsa(ncclComm_t, team_t, int);
int ncclLLA2ACalcSlots(int, int);

static void was_refused(const char* name, bool refused) {
  const char* message = ncclGetLastError(NULL);
  if (!refused || !strstr(message, name) || !strstr(message, "support"))
    FAIL("%s was not refused as unsupported; last error: %s", name, message);
  printf("refused %s\n", name);
}

#define GIVES_INVALID_USAGE(name, ...) was_refused(#name, name(__VA_ARGS__) == ncclInvalidUsage)
#define GIVES_EMPTY_TEAM(name, ...) was_refused(#name, name(__VA_ARGS__).nRanks == 0)
#define GIVES_NO_NUMBER(name, ...) was_refused(#name, name(__VA_ARGS__) <= 0)

CASE(unsupported_calls) {
  static _Alignas(NCCL_WIN_REQUIRED_ALIGNMENT) char a[4096], b[4096];
  team_t team = {ranks, rank, 1};
  ncclWindow_t window;
  OK(ncclCommWindowRegister(comm, a, sizeof a, &window, NCCL_WIN_DEFAULT));

  GIVES_INVALID_USAGE(ncclDevCommCreate, comm, a, b);
  GIVES_INVALID_USAGE(ncclDevCommDestroy, comm, a);
  GIVES_INVALID_USAGE(ncclGetLsaMultimemDevicePointer, window, 0, b);
  GIVES_INVALID_USAGE(ncclGetMultimemDevicePointer, window, 0, (multimem_t){a}, b);
  GIVES_INVALID_USAGE(ncclGetLsaDevicePointer, window, 0, 0, b);
  GIVES_INVALID_USAGE(ncclGetPeerDevicePointer, window, 0, 0, b);
  GIVES_INVALID_USAGE(ncclGetMultimemDeviceLeInfo, window, 0, a, b);
  GIVES_INVALID_USAGE(ncclGetCftDeviceLeInfo, window, 0, 0, team, a, b);
  GIVES_INVALID_USAGE(ncclGetPeerDeviceLeInfo, window, 0, 0, a, b);
  GIVES_INVALID_USAGE(ncclLsaBarrierCreateRequirement, team, 1, a, b);
  GIVES_INVALID_USAGE(ncclGinBarrierCreateRequirement, comm, team, 1, a, b);
  GIVES_INVALID_USAGE(ncclGinOutboxCreateRequirement, 1, 10, a, b);
  GIVES_INVALID_USAGE(ncclGinInboxA2ACreateRequirement, team, 1, 10, a, b);
  GIVES_INVALID_USAGE(ncclLLA2ACreateRequirement, 1, 1, a, b);
  GIVES_EMPTY_TEAM(ncclTeamWorld, comm);
  GIVES_EMPTY_TEAM(ncclTeamLsa, comm);
  GIVES_EMPTY_TEAM(ncclTeamRail, comm);
  GIVES_EMPTY_TEAM(ncclTeamCft, comm, 0);
  GIVES_EMPTY_TEAM(ncclTeamCftMultimem, comm);
  GIVES_NO_NUMBER(ncclTeamRankToWorld, comm, team, 1);
  GIVES_NO_NUMBER(ncclTeamRankToLsa, comm, team, 1);
  GIVES_NO_NUMBER(ncclLLA2ACalcSlots, 16, 8);

  GIVES_INVALID_USAGE(ncclPutSignal, b, 1, ncclInt8, 0, window, 0, 0, 0, 0, comm, NULL);
  GIVES_INVALID_USAGE(ncclSignal, 0, 0, 0, 0, comm, NULL);
  GIVES_INVALID_USAGE(ncclWaitSignal, 1, &(ncclWaitSignalDesc_t){.opCnt = 1}, comm, NULL);

  ncclEncryptionConfig_t encryption = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
  OK(ncclSetEncryption(&encryption));
  encryption.mode = NCCL_ENCRYPTION_MODE_PSK, encryption.psk = "00112233445566778899aabbccddeeff";
  GIVES_INVALID_USAGE(ncclSetEncryption, &encryption);
  CHECK(!strstr(ncclGetLastError(NULL), encryption.psk));

  verify_member(comm, rank, ranks);
}
