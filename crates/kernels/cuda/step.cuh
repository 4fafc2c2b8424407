// One step of a lane, or one piece of a wide step.
//
// A lone warp gets through only a few hundred instructions in a microsecond, and all others wait
// for it. So the host has worked out what it can, each operand has a thread of its own, and those
// are the block's last threads, whose bookkeeping can overlap the first ones' sweep of a small chunk.
#pragma once
#include "fifo.cuh"

enum Outcome { MOVED, BLOCKED, ABORTED };

// What an operand's thread owes its connection once the sweep is over.
enum Duty : u32 { NOTHING = 0, CREDIT = 1, HEADER = 2, RELEASE = 4, WIPE = 8 };

// What that takes, kept out of the registers that a sweep needs.
struct alignas(16) Errand {
  // Of the credit or of the header.
  u64 address;
  // A borrower's recall word, or 0.
  u64 recall;
  // The rest of the header; or the credit, and the slot to wipe.
  Pack words;
};
__shared__ Errand errands[MAX_OPERANDS];

INLINE u32 operand_number() { return blockDim.x - 1 - threadIdx.x; }

// The most that a block has in the lane's round.
INLINE u32 round_bytes(const Task& task, const Lane& lane) {
  const Geometry& geometry = task.geometry;
  return min(geometry.end - min(geometry.end, lane.offset), geometry.chunk);
}

INLINE u64 address_in(const Task& task, Place buffer, u32 block, u64 offset) {
  return (&task.input)[buffer] + block * (&task.geometry.input_stride)[buffer] + offset;
}

// An operand's part in a step.
struct Share {
  Operand operand;
  End end;
  // For a connection: how it stood before the step, and where the data lies if not in the slot.
  Link link;
  u64 lent;

  INLINE bool is_link() const { return operand.place == PEER; }
  INLINE bool is(Mark mark) const { return operand.marks & mark; }
};

// Finds the operand's chunk, as `Geometry::chunk` has it. For a connection that is the one to lend.
INLINE void locate(const Task& task, Program& program, const Lane& lane, const Step& step,
                   Share& share) {
  const Operand operand = share.operand;
  const u32 number = lane.number + operand.copy, block = program.at<u32>(step.blocks + 4 * number);
  const long long left = task.geometry.total - (block * task.geometry.block + lane.offset);
  End& end = share.end;
  end.bytes = max(min(left, (long long)round_bytes(task, lane)), 0ll);
  end.address = address_in(task, operand.buffer, block, lane.offset), end.wire = SIMPLE;
  if (operand.place == SCRATCH)
    end.address = program.scratch + u64(operand.index + number) * u32(task.geometry.chunk);
  // In place, a copy from the input to the output has nothing to do.
  if (share.is(COPIES_INPUT) && !(share.is(SCALED) && task.scaling != UNSCALED) &&
      end.address == address_in(task, INPUT, block, lane.offset)) {
    end.wire = SKIPPED;
  }
}

// Waits a while for room, and picks the slice's wire and place. The receiver follows.
INLINE bool plan_send(const Task& task, Program& program, const Lane& lane, const Step& step,
                      Share& share, u32 polls) {
  Link &link = share.link, &kept = program.at<Link>(share.operand.index);
#pragma unroll 1
  for (; !has_room(link); kept.credited = link.credited = acquire(link.credit))
    if (polls-- == 0) return false;
  // A flagged slice must not be left half sent, as a wide one is between its pieces.
  const bool possible = (link.protocols >> task.protocol & 1) && step.span == 1;
  share.end.wire = possible ? task.protocol : SIMPLE;
  const u64 shift = share.operand.buffer == INPUT ? link.shift[INPUT] : link.shift[OUTPUT];
  const bool lends = share.is(LENDS) && !(share.is(SCALED) && task.scaling == PRE);
  share.lent = lends && shift ? share.end.address + shift - 1 : 0;
  if (link.reach == REACH_NIC && round_bytes(task, lane) * step.span >= LEAST_DIRECT) {
    if (lane.piece == 0) kept.place = direct_slot(program, link);
    share.lent = kept.place;
  }
  return true;
}

// Waits a while for the slice.
INLINE bool await_slice(const Task& task, Share& share, u32 polls) {
  Header header;
#pragma unroll 1
  while (!poll_header(share.link, header))
    if (--polls == 0) return false;
  share.end.wire = header.wire(), share.lent = header.lent();
  return header.is_of({task.bytes, task.call}, share.link);
}

// Whether the operand is ready. If so its end is in `share`.
INLINE bool prepare(const Task& task, Program& program, const Lane& lane, const Step& step,
                    Share& share, u32 polls) {
  End& end = share.end;
  if (share.is_link()) share.link = program.at<Link>(share.operand.index);
  locate(task, program, lane, step, share);
  if (share.is_link()) {
    const Link& link = share.link;
    if (!(share.is(SINK) ? plan_send(task, program, lane, step, share, polls)
                         : await_slice(task, share, polls)))
      return false;
    end.address = share.lent ? share.lent : slot_address(program, link, end.wire);
    end.address += lane.piece * u32(task.geometry.chunk);
    end.flag = flag_of(program, link, end.wire), end.peer = link.peer;
    if (share.lent && share.is(SINK) && !link.drains) end.wire = SKIPPED;
  }
  const bool awkward = end.wire == LL || end.address % PACK != 0;
  end.traits = (share.is(SINK) ? NEEDED : 0) | (awkward ? AWKWARD : 0) |
               (end.wire == LL128 ? LINES : 0) | (end.bytes % PACK ? RAGGED : 0);
  if (end.wire == SKIPPED) end.traits = 0;
  return true;
}

// Counts a slice that is about to be swept for the last time, and notes what is left to do after.
INLINE u32 commit(const Task& task, Program& program, const Lane& lane, const Step& step,
                  const Share& share, Errand& errand) {
  const Link& link = share.link;
  const u32 wire = share.end.wire == SKIPPED ? SIMPLE : share.end.wire;
  const bool borrowed = share.lent && !link.drains;
  Link& kept = program.at<Link>(share.operand.index);
  u32 duty = NOTHING;
  if (share.is(SINK)) {
    const u32 earlier = lane.piece * u32(task.geometry.chunk);
    const u32 length = earlier + share.end.bytes, tag = tag_of(link);
    const Pack rest = Header::rest_of(task.call, share.lent, wire, length, tag);
    if (wire != SIMPLE)
      post_header(header_of(link), {Header::print_of(task.bytes, task.call, tag), rest});
    // An input was complete before the kernel began, and so needs no release.
    else duty = borrowed && share.operand.buffer == INPUT ? HEADER : HEADER | RELEASE;
    errand = {header_of(link), 0, rest};
    if (share.lent || link.drains) kept.lent = link.position + 1;
  } else {
    // A credit takes no release: each load's value was used, and so the load had ended.
    duty = is_due_for_wipe(link) ? CREDIT | WIPE | RELEASE : CREDIT;
    errand = {link.credit, borrowed ? recall_word(link) : 0,
              {link.position + 1, slot_address(program, link, LL)}};
  }
  global<u64>(link.counter) = kept.position = link.position + 1;
  return duty;
}

// The lane after this piece.
INLINE Lane advanced(const Task& task, Lane lane, const Step& step) {
  if (++lane.piece == step.span) lane.piece = 0;
  if (++lane.number == step.numbers) lane.number = 0, lane.step += sizeof(Step);
  if (lane.step == lane.end_step) {
    lane.offset += task.geometry.chunk;
    lane.step = lane.offset < task.geometry.end ? lane.first_step : 0;
  }
  return lane;
}

// Runs the lane's next step if its sources have come and its sinks have room.
INLINE Outcome try_step(const Task& task, Program& program, Lane& kept, Watch& watch, u32 polls) {
  const Lane lane = kept;
  const Step step = program.at<Step>(lane.step);
  const u32 me = operand_number();
  Share share = {};
  bool ready = true;
  if (me < step.count) {
    share.operand = program.at<Operand>(step.operands + me * sizeof(Operand));
    ready = prepare(task, program, lane, step, share, polls);
    ends[me] = share.end;
  }
  if (threadIdx.x == 0) {
    const u8 pre = task.scaling == PRE ? step.pre : NO_PRE;
    const bool post = task.scaling == POST && step.post;
    sweeping = {step.count, step.sources, step.width, step.fan,
                pre,        post,         task.op,    task.type,
                round_bytes(task, lane), step.inverse};
    scalar = task.scalar, position = {task.bytes, task.call, watch.steps};
  }
  if (!__syncthreads_and(ready))
    return watch.blocked(polls, task, ready ? NOBODY : share.link.peer) ? ABORTED : BLOCKED;

  u32 duty = NOTHING;
  if (me < step.count) {
    errands[me].recall = 0;
    if (share.is_link() && lane.piece + 1 == step.span)
      duty = commit(task, program, lane, step, share, errands[me]);
    if (me == 0) kept = advanced(task, lane, step);
  }
  if (__syncthreads_or(!sweep())) return ABORTED;

  const Errand errand = errands[me % MAX_OPERANDS];
  if (duty & WIPE) wipe(program, errand.words.high);
  if (duty & RELEASE) release();
  if (task.protocol == SIMPLE) {
    // The first threads ask, while the last ones fence.
    const u64 word = threadIdx.x < sweeping.count ? errands[threadIdx.x].recall : 0;
    const bool recalled = word && acquire(word);
    // What was read of a loan that has been recalled is not passed on.
    if (__syncthreads_or(recalled)) {
      while (!watch.blocked(PATIENCE, task, recalled ? ends[threadIdx.x].peer : NOBODY)) {}
      return ABORTED;
    }
  }
  if (duty & CREDIT) post(errand.address, errand.words.low);
  if (duty & HEADER) {
    const Pack print = Header::print_of(task.bytes, task.call, u8(errand.words.low));
    post_header(errand.address, {print, errand.words});
  }
  watch.moved();
  return MOVED;
}
