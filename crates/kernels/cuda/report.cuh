// What a block tells the host's monitor. Every loop that waits for a peer must say so here: the
// host cannot tell a wait that it does not hear of from work.
#pragma once
#include "memory.cuh"

// The rank's `Status`, and the number of this block's `Report` in it.
__shared__ u64 status;
__shared__ u32 reporter;

INLINE u64 report() { return status + OFFSET(Status, reports) + reporter * sizeof(Report); }

// Where a block is: a call's fingerprint, and the block's steps so far, by which the host tells one
// long wait from many short ones.
struct Position {
  u64 bytes, call;
  u32 steps;
};

constexpr u32 NOBODY = ~0u;
// Polls between two looks at the clock.
constexpr u32 PATIENCE = 64;
// Cycles between two trips across the bus, for which all waiting blocks queue.
constexpr u32 QUIET = 1 << 20;

INLINE u32 now() {
  u32 cycles;
  asm volatile("mov.u32 %0, %%clock;" : "=r"(cycles));
  return cycles;
}

// If it has been quiet `since` long enough, tells whom this thread waits for, if anyone; and if it
// `listens`, says whether the rank has been aborted.
INLINE bool gives_up(u32& since, const Position& position, u32 peer, bool listens = true) {
  if (now() - since < QUIET) return false;
  since = now();
  if (peer != NOBODY) {
    u64 slot = report() + OFFSET(Report, waits) + peer % WAIT_SLOTS * sizeof(Report::waits[0]);
    post(slot, position.bytes), post(slot + 8, position.call);
    post(slot + 16, u64(position.steps) << 32 | (peer + 1));
  }
  return listens && peek(status + OFFSET(Status, abort)) != 0;
}

__shared__ u32 mismatched;

// Tells of the first peer that is found to have made another call.
INLINE void report_mismatch(u32 peer, Pack ours, Pack theirs) {
  if (atomicExch(&mismatched, 1)) return;
  const u64 our = report() + OFFSET(Report, ours), their = report() + OFFSET(Report, theirs);
  post(our, ours.low), post(our + 8, ours.high);
  post(their, theirs.low), post(their + 8, theirs.high);
  release();
  post(report() + OFFSET(Report, mismatch), peer + 1);
}

// What a block knows about its waiting.
struct Watch {
  // Polls since the last progress; the same in all threads, as are the next two.
  u32 polls = 0;
  u32 steps = 0;
  // A random number, drawn at each look at the clock.
  u32 dice = 0;
  u32 since = now();

  INLINE void moved() { polls = 0, steps++, since = now(); }

  // Ends a try that found something not ready; `awaited` is the peer that this thread found so.
  // True if the rank has been aborted.
  INLINE bool blocked(u32 tried, const Task& task, u32 awaited) {
    if ((polls += tried) < PATIENCE) return false;
    // Blocked lanes take turns, so with a fixed period the same one would report every time.
    dice = dice * 1664525 + 1013904223, polls = dice >> 28;
    const Position position = {task.bytes, task.call, steps};
    return __syncthreads_or(gives_up(since, position, awaited, threadIdx.x == 0));
  }
};
