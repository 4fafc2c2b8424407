// The kernels' entry points.
#include "express.cuh"
#include "walk.cuh"

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) ferrule_walk(const Launch launch) {
  walk(launch);
  // Tells the host that it may write another work list here.
  if (launch.spilled && threadIdx.x == 0) post(launch.spilled - 8 * u64(1 + blockIdx.x), 1);
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) ferrule_express(const Launch launch) {
  express(launch);
}

// Writes a pattern the way that data will travel, for the memory's owner to check.
extern "C" __global__ void ferrule_prove(const Proof proof) {
  describe_layout();
  store(proof.address + threadIdx.x * PACK,
        {proof.token + 2 * threadIdx.x, proof.token + 2 * threadIdx.x + 1});
}
