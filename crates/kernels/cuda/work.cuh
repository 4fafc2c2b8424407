// Reading a launch's work list, as src/cuda/work.rs lays it out, and finding a task's programs.
#pragma once
#include "memory.cuh"

constexpr u32 TASK_WORDS = sizeof(Task) / 8;

INLINE u64 work_word(const Launch& launch, u32 index) {
  return launch.spilled ? load_word(launch.spilled + 8 * u64(index)) : launch.words[index];
}

// Where this block's queues start, and its number among its rank's blocks.
struct Heads {
  u32 transfers, collectives, transfer_queues, block;

  INLINE explicit Heads(const Launch& launch) {
    const u64 word = work_word(launch, blockIdx.x);
    transfers = word & 0xffffff, collectives = word >> 24 & 0xffffff;
    transfer_queues = u8(word >> 48), block = word >> 56;
  }
};

// `channel`'s program among the task's originals, or in its cache.
INLINE u64 program_in(u64 programs, const Task& task, u32 channel) {
  return programs + channel * task.program_words * u32(sizeof(u64));
}

// The host cannot write device memory without waiting for kernels or being captured in a graph, so
// the first kernel to need a program copies it from the host's original.
INLINE void fill_cache(const Task& task, u32 channel) {
  const u64 from = program_in(task.original, task, channel), to = program_in(task.cache, task, channel);
#pragma unroll 1
  for (u32 at = threadIdx.x * PACK; at < task.program_words * sizeof(u64); at += blockDim.x * PACK)
    store(to + at, load(from + at));
  __syncthreads();
}
