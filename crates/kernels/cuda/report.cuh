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

INLINE void report_wait(const Position& position, u32 peer) {
  u64 slot = report() + OFFSET(Report, waits) + peer % WAIT_SLOTS * sizeof(Report::waits[0]);
  post(slot, position.bytes), post(slot + 8, position.call);
  post(slot + 16, u64(position.steps) << 32 | (peer + 1));
}
