// Walking schedules.
//
// A block works through queues of tasks: one for the collectives on its channel, and one for each
// of its connections that has sends or receives. It tries the next step of each lane of each queue
// in turn and runs those that are ready, so no lane can hold up another.
#pragma once
#include "step.cuh"
#include "work.cuh"

// Programs that fit in their queue's share of this run from shared memory, others from their cache.
constexpr u32 PROGRAM_PACKS = 1024;

struct Queue {
  Task task;
  // Null unless a task is running.
  Program* program;
  // The task that is due to begin, as an index into the work list; else 0.
  u32 due;
};

__shared__ Queue queues[MAX_QUEUES];
__shared__ Pack programs[PROGRAM_PACKS];

// Loads the first task from `first` on that has channels enough to reach this block.
INLINE void load_task(const Launch& launch, u32 first, u32 block, Task& task) {
#pragma unroll 1
  for (;;) {
    if (threadIdx.x < TASK_WORDS)
      reinterpret_cast<u64*>(&task)[threadIdx.x] = work_word(launch, first + threadIdx.x);
    __syncthreads();
    if (task.channels == 0 || block < task.channels) return;
    first = task.next;
    __syncthreads();
  }
}

INLINE Program& load_program(const Task& task, u32 channel, Pack* room, u32 room_packs) {
  const u32 packs = task.program_words / 2;
  const u64 cache = program_in(task.cache, task, channel);
  const bool fits = packs <= room_packs;
#pragma unroll 1
  for (;; fill_cache(task, channel)) {
    bool missing = false;
#pragma unroll 1
    for (u32 i = threadIdx.x; i < (fits ? packs : 1); i += blockDim.x) {
      const Pack pack = room[i] = load(cache + i * PACK);
      missing |= i == 0 && pack.low == 0;
    }
    if (!__syncthreads_or(missing)) return fits ? *reinterpret_cast<Program*>(room) : global<Program>(cache);
  }
}

// What turns an address in one of the task's buffers into the peer's address for it, plus 1; or 0
// if the peer cannot read it. Looked up now, since a graph outlives what was mapped at its capture.
INLINE u64 shift_of(const Task& task, u32 reach, Place buffer) {
  if (!task.lends || !reach || reach == REACH_NIC) return 0;
  if (reach == REACH_CONTEXT) return 1;
  return task.loans[buffer] ? load_word(task.loans[buffer] + (reach - 1) * sizeof(u64)) : 0;
}

// Loads a queue's next task, its program and the counters of its connections.
INLINE Program* begin(const Launch& launch, Queue& queue, u32 first, u32 block, Pack* room,
                      u32 room_packs) {
  Task& task = queue.task;
  load_task(launch, first, block, task);
  const u32 channel = task.channels ? block : 0;
  const u64 range = task.geometry.end, start = channel * range;
  Program& program = load_program(task, channel, room, room_packs);

#pragma unroll 1
  for (u32 i = operand_number(); i < program.links; i += blockDim.x) {
    Link& kept = program.link(i);
    const Link link = kept;
    const u64 position = peek(link.counter);
    const u64 input = shift_of(task, link.reach, INPUT), output = shift_of(task, link.reach, OUTPUT);
    // Asked for while the counter is on its way, so that the first sends need not ask.
    if (link.credited != RECEIVES) kept.credited = acquire(link.credit);
    kept.position = position, kept.lent = 0, kept.shift[INPUT] = input, kept.shift[OUTPUT] = output;
  }
  if (threadIdx.x == 0) {
    const u64 calls = peek(program.calls);
#pragma unroll 1
    for (u32 i = 0; i < program.lanes; i++)
      program.lane(i).offset = start, program.lane(i).step = program.lane(i).first_step;
    task.geometry.end = min(task.geometry.block, start + range);
    if (task.channels && channel >= task.later_channels) task.next = 0;
    if (task.scaling == PRE_INDIRECT)
      task.scalar = load_factor(task.scalar, task.type), task.scaling = PRE;
    status = program.status, queue.program = &program, queue.due = 0;
    task.call |= calls << SEQUENCE_SHIFT, global<u64>(program.calls) = calls + 1;
  }
  __syncthreads();
  return &program;
}

// Gives each lane a turn. MOVED once all have ended.
INLINE Outcome try_lanes(const Task& task, Program& program, Watch& watch, bool alone) {
  const u32 lanes = program.lanes;
  // A lane that is alone can afford to wait where it is.
  const u32 polls = alone && lanes == 1 ? PATIENCE : 1;
  Outcome outcome = MOVED;
#pragma unroll 1
  for (u32 number = 0; number < lanes; number++) {
    Lane& lane = program.lane(number);
#pragma unroll 1
    while (lane.step) {
      if (try_step(task, program, lane, watch, polls) == ABORTED) return ABORTED;
      if (polls == 1) break;
    }
    if (lane.step) outcome = BLOCKED;
  }
  return outcome;
}

// Ends a task whose lanes are done, once peers have read all that it lent them and proxies have
// sent all that it gave them.
INLINE Outcome try_finish(const Task& task, Program& program, Watch& watch) {
  u32 awaited = NOBODY;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < program.links; i += blockDim.x) {
    const Link& link = program.link(i);
    if (link.lent && acquire(link.credit) < link.lent) awaited = link.peer;
  }
  if (!__syncthreads_or(awaited != NOBODY)) return watch.moved(), MOVED;
  return watch.blocked(1, task, awaited) ? ABORTED : BLOCKED;
}

// Recalls what unfinished tasks have lent.
INLINE void abandon(u32 count) {
#pragma unroll 1
  for (u32 index = 0; index < count; index++) {
    Program* program = queues[index].program;
#pragma unroll 1
    for (u32 i = threadIdx.x; program && i < program->links; i += blockDim.x)
      if (program->link(i).lent) recall(program->link(i));
  }
}

INLINE void walk(const Launch& launch) {
  const Heads heads(launch);
  const u32 count = heads.transfer_queues + (heads.collectives != 0);
  const u32 room = PROGRAM_PACKS >> (32 - __clz(count - 1));
#pragma unroll 1
  for (u32 i = threadIdx.x; i < count; i += blockDim.x) {
    queues[i].program = nullptr;
    queues[i].due = i < heads.transfer_queues ? heads.transfers + i * TASK_WORDS : heads.collectives;
  }
  if (threadIdx.x == 0) mismatched = 0, reporter = heads.block;
  __syncthreads();

  Watch watch;
#pragma unroll 1
  for (u32 live = count, index = 0;; index = index + 1 == count ? 0 : index + 1) {
    Queue& queue = queues[index];
    Program* program = queue.program;
    if (queue.due) program = begin(launch, queue, queue.due, reporter, programs + index * room, room);
    if (!program) continue;
    Outcome outcome = try_lanes(queue.task, *program, watch, live == 1);
    if (outcome == MOVED) outcome = try_finish(queue.task, *program, watch);
    if (outcome == ABORTED) return abandon(count);
    if (outcome == BLOCKED) continue;
    if (queue.task.next == 0 && --live == 0) return;
    if (threadIdx.x == 0) queue.program = nullptr, queue.due = queue.task.next;
    __syncthreads();
  }
}
