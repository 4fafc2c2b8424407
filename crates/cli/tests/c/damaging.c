/* The example network plugin, but it flips a bit in the middle of each large message that arrives. */

#include "example.c"

static ncclResult_t damaging_test(void *oldest, int *done, int *sizes) {
  struct request *request = oldest;
  int receives = !request->comm->sends;
  ncclResult_t result = net_test(oldest, done, sizes);
  if (*done && receives && request->size >= 4096) request->data[request->size / 2] ^= 0x10;
  return result;
}

__attribute__((constructor)) static void install(void) { ncclNetPlugin_v12.test = damaging_test; }
