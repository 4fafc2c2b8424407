/* ncclMemAlloc, registration and windows. */
#include "model.h"

CASE(every_collective_on_mapped_and_registered_buffers) {
  const size_t counts[] = {5, 20011, 400009};
  for (enum memory memory = MEM_ALLOC; memory <= MEM_ALLOC_REGISTERED; memory++) {
    for (enum collective kind = 0; kind < COLLECTIVES; kind++) {
      FOR_EACH(count, counts) {
        verify_driven(CALL(kind, *count, .memory = memory, .salt = memory, .root = ranks - 1,
                           .in_place = (kind + memory + (count - counts)) % 2, .input_offset = 4));
      }
    }
  }
}

static int shared_mappings_of_at_least(size_t bytes) {
  FILE* maps = fopen("/proc/self/maps", "r");
  int count = 0;
  char mode[5];
  for (size_t from, to; fscanf(maps, "%zx-%zx %4s%*[^\n]", &from, &to, mode) == 3;)
    count += mode[3] == 's' && to - from >= bytes;
  fclose(maps);
  return count;
}

CASE(a_peer_maps_the_buffer_instead_of_receiving_copies, .ranks = 2) {
  enum { BYTES = 96 << 20 };
  float* data;
  OK(ncclMemAlloc((void**)&data, BYTES));
  EQUAL(shared_mappings_of_at_least(BYTES), 1);
  /* Out of place: two ranks that work in place find copying faster. */
  OK(ncclAllReduce(data, data + (1 << 20), 1 << 20, ncclFloat, ncclSum, comm, NULL));
  EQUAL(shared_mappings_of_at_least(BYTES), 2);
  barrier();
  OK(ncclMemFree(data));
}

CASE(only_some_ranks_have_mapped_buffers, .ranks = 3, .each_transport = true) {
  for (int mapped = 1; mapped < 7; mapped++)
    for (enum collective kind = 0; kind < COLLECTIVES; kind++)
      verify(comm, CALL(kind, 100003, .salt = mapped, .in_place = mapped % 3 == 0,
                        .memory = mapped >> rank & 1 ? MEM_ALLOC : ORDINARY));
}

/* A peer that is still reading in place after the call has returned would see the next round. */
CASE(a_mapped_buffer_is_its_owners_again_when_the_call_returns, .ranks = 3) {
  enum { COUNT = 100000 };
  int* data;
  OK(ncclMemAlloc((void**)&data, 2 * COUNT * sizeof *data));
  for (int round = 0; round < 100; round++) {
    for (int i = COUNT; i--;) data[i] = round + rank;
    OK(ncclAllReduce(data, data + COUNT, COUNT, ncclInt32, ncclSum, comm, NULL));
    for (int i = COUNT; i--;) data[i] = -1;
    for (int i = 0; i < COUNT; i++) EQUAL(data[COUNT + i], 3 * round + 3);
    for (int i = COUNT; i--;) data[COUNT + i] = -1;
  }
  OK(ncclMemFree(data));
}

CASE(memory_needs_no_communicator, .ranks = 1, .bare = true) {
  void* memory;
  OK(ncclMemAlloc(&memory, 1));
  EQUAL((uintptr_t)memory % NCCL_WIN_REQUIRED_ALIGNMENT, 0);
  *(volatile char*)memory = 1;
  OK(ncclMemFree(memory));
  CHECK(ncclMemFree(memory) != ncclSuccess);
  OK(ncclMemFree(NULL));
  OK(ncclMemAlloc(&memory, 0));
  OK(ncclMemFree(memory));
  CHECK(ncclMemAlloc(&memory, SIZE_MAX) != ncclSuccess);
}

CASE(a_buffer_may_be_registered_twice_or_never_deregistered, .ranks = 2) {
  static int data[1024];
  void *first, *second;
  OK(ncclCommRegister(comm, data, sizeof data, &first));
  OK(ncclCommRegister(comm, data, sizeof data, &second));
  OK(ncclCommDeregister(comm, first));
  OK(ncclCommDeregister(comm, NULL));
  data[1023] = rank + 1;
  OK(ncclAllReduce(data, data, COUNT_OF(data), ncclInt32, ncclSum, comm, NULL));
  EQUAL(data[1023], 3);
}

CASE(a_window_gives_back_its_buffer, .ranks = 2, .each_transport = true) {
  enum { COUNT = 65536 };
  int* data;
  void* found;
  ncclWindow_t window;
  OK(ncclMemAlloc((void**)&data, COUNT * sizeof *data));
  OK(ncclCommWindowRegister(comm, data, COUNT * sizeof *data, &window, NCCL_WIN_COLL_SYMMETRIC));
  OK(ncclWinGetUserPtr(comm, window, &found));
  CHECK(found == data);
  for (int i = 0; i < COUNT; i++) data[i] = i + rank;
  OK(ncclAllReduce(data, data, COUNT, ncclInt32, ncclSum, comm, NULL));
  for (int i = 0; i < COUNT; i++) EQUAL(data[i], 2 * i + 1);
  OK(ncclCommWindowDeregister(comm, window));
  BAD_ARGUMENT(ncclWinGetUserPtr(comm, window, &found), "win");
  OK(ncclMemFree(data));
}
