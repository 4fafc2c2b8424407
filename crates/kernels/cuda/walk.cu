// The kernel that walks schedules.
//
// A block works through queues of tasks: one queue of collectives on one channel, or one queue for
// each connection that has sends or receives. It tries the next step of each lane of each queue in
// turn and runs those that are ready, so no lane can hold up another. During a step, thread i looks
// after operand i, and all threads move the data.
#include "fifo.cuh"

// Programs that fit in their queue's share of this run from shared memory, others from their cache.
constexpr u32 PROGRAM_WORDS = 2048;
constexpr u32 TASK_WORDS = sizeof(Task) / 8;

struct Queue {
  Task task;
  // Null once the queue is empty.
  Program* program;
  // The task that is due to begin, as an index into the work list; else 0.
  u32 due;
  // Lanes that have steps left.
  u32 running;
};

__shared__ Queue queues[MAX_QUEUES];
__shared__ End ends[MAX_OPERANDS];
// The header of each operand's slice, kept out of the registers that a sweep needs.
__shared__ Header headers[MAX_OPERANDS];
__shared__ u64 programs[PROGRAM_WORDS];
__shared__ u32 mismatched;

// What a block knows about its waiting. All its threads hold the same.
struct Watch {
  // Polls since the last progress.
  u32 polls;
  u32 steps;
  // A random number, drawn at each report.
  u32 dice;
};

enum Outcome { MOVED, BLOCKED, ABORTED };

INLINE u64 work_word(const Launch& launch, u32 index) {
  return launch.spilled ? peek(launch.spilled + 8 * u64(index)) : launch.words[index];
}

// What turns an address in one of the task's buffers into the peer's address for it, plus 1; or 0
// if the peer cannot read it. Looked up now, since a graph outlives what was mapped at its capture.
INLINE u64 shift_of(const Task& task, const Link& link, Place buffer) {
  if (!task.lends || !link.reach || link.reach == REACH_NIC) return 0;
  if (link.reach == REACH_CONTEXT) return 1;
  return task.loans[buffer] ? peek(task.loans[buffer] + (link.reach - 1) * sizeof(u64)) : 0;
}

// Loads a queue's next task, its program and the counters of its connections.
INLINE void begin(const Launch& launch, Queue& queue, u64* room, u32 room_words) {
  u32 first = queue.due;
  if (threadIdx.x < TASK_WORDS)
    reinterpret_cast<u64*>(&queue.task)[threadIdx.x] = work_word(launch, first + threadIdx.x);
  __syncthreads();

  // The host cannot write device memory without waiting for kernels or being captured in a graph,
  // so the first kernel to need a program copies it from the host's original.
  Task& task = queue.task;
  u32 words = task.program_words;
  u64* cache = &global<u64>(task.cache);
  u64* working = words <= room_words ? room : cache;
  bool missing = threadIdx.x == 0 && cache[0] == 0;
  if (working != cache) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < words; i += blockDim.x) working[i] = cache[i];
  }
  if (__syncthreads_or(missing)) {
#pragma unroll 1
    for (u32 i = threadIdx.x; i < words; i += blockDim.x)
      working[i] = cache[i] = peek(task.original + 8 * u64(i));
    __syncthreads();
  }

  Program& program = *reinterpret_cast<Program*>(working);
#pragma unroll 1
  for (u32 i = threadIdx.x; i < program.links; i += blockDim.x) {
    Link& link = program.link(i);
    link.position = global<u64>(link.counter), link.lent = 0;
    link.shift[INPUT] = shift_of(task, link, INPUT);
    link.shift[OUTPUT] = shift_of(task, link, OUTPUT);
  }
#pragma unroll 1
  for (u32 i = threadIdx.x; i < program.lanes; i += blockDim.x) program.lane(i).round = 0;
  // The last thread is the least likely to have had a counter to wait for.
  if (threadIdx.x == blockDim.x - 1) {
    task.call |= global<u64>(program.calls)++ << SEQUENCE_SHIFT;
    if (task.scaling == PRE_INDIRECT)
      task.scalar = load_factor(task.scalar, task.type), task.scaling = PRE;
    status = program.status;
    queue.program = &program, queue.due = 0, queue.running = program.lanes;
  }
  __syncthreads();
}

INLINE void report_mismatch(const Link& link, const Task& task, const Header& header) {
  if (atomicExch(&mismatched, 1)) return;
  post(report() + OFFSET(Report, ours), task.bytes),
      post(report() + OFFSET(Report, ours) + 8, task.call);
  post(report() + OFFSET(Report, theirs), header.bytes),
      post(report() + OFFSET(Report, theirs) + 8, header.call);
  release();
  post(report() + OFFSET(Report, mismatch), link.peer + 1);
}

// Ends a try that found something not ready. `awaited` is the link that this thread found so.
INLINE Outcome blocked(Watch& watch, u32 polls, const Task& task, const Link* awaited) {
  watch.polls += polls;
  if (watch.polls < PATIENCE) return BLOCKED;
  // Blocked lanes take turns, so with a fixed period the same one would report every time.
  watch.dice = watch.dice * 1664525 + 1013904223, watch.polls = watch.dice >> 28;
  if (awaited) report_wait({task.bytes, task.call, watch.steps}, awaited->peer);
  return __syncthreads_or(threadIdx.x == 0 && aborted(status)) ? ABORTED : BLOCKED;
}

INLINE Outcome moved(Watch& watch) {
  watch.polls = 0, watch.steps++;
  return MOVED;
}

// One block's chunk in one round, as `Geometry::chunk` has it.
struct Chunk {
  u64 block, offset;
  u32 bytes;

  INLINE Chunk(const Geometry& geometry, u32 block, u64 round) : block(block) {
    offset = geometry.start + round * geometry.chunk;
    u64 end = min(geometry.end, geometry.total - min(geometry.total, block * geometry.block));
    bytes = min(end - min(end, offset), geometry.chunk);
  }
  INLINE u64 in(const Task& task, Place buffer) const {
    if (buffer == INPUT) return task.input + block * task.geometry.input_stride + offset;
    return task.output + block * task.geometry.output_stride + offset;
  }
};

// The header that a sender will post. The sender alone picks the wire, and the receiver follows.
INLINE Header plan_slice(const Queue& queue, const Step& step, const Link& link,
                         const Chunk& chunk) {
  const Task& task = queue.task;
  // The pieces of a wider slice would share LL128's lines.
  bool possible =
      (link.protocols >> task.protocol & 1) && (task.protocol != LL128 || step.span == 1);
  Header header = {task.bytes, task.call, 0, possible ? task.protocol : SIMPLE, 0};
  bool changed = step.lent == INPUT && step.pre != NO_PRE && task.scaling == PRE;
  if (step.lends && !changed && link.shift[step.lent])
    header.lent = chunk.in(task, step.lent) + link.shift[step.lent] - 1;
  if (link.reach == REACH_NIC && chunk.bytes * step.span >= LEAST_DIRECT)
    header.lent = direct_slot(*queue.program, link);
  return header;
}

// Runs the lane's next step if its sources have come and its sinks have room.
INLINE Outcome try_step(Queue& queue, Lane& lane, Watch& watch, u32 polls) {
  const Task& task = queue.task;
  Program& program = *queue.program;
  const Step& step = program.step(lane.step);
  const u32 count = step.sources + step.sinks;
  const bool mine = threadIdx.x < count, sink = threadIdx.x >= step.sources;

  Operand operand = {};
  if (mine) operand = program.operand(step.first_operand + threadIdx.x);
  Link* link = operand.place == PEER ? &program.link(operand.index) : nullptr;
  Header found = {};
  bool ready = !link;
#pragma unroll 1
  for (u32 poll = 0; !ready && poll < polls; poll++)
    ready = sink ? has_room(*link) : poll_header(*link, found);
  if (link && ready && !sink && (found.bytes != task.bytes || found.call != task.call)) {
    // The step never becomes ready, which holds the stream until the application aborts.
    report_mismatch(*link, task, found);
    ready = false;
  }
  if (link && ready && is_recalled(*link, found)) ready = false;
  Header& header = headers[threadIdx.x % MAX_OPERANDS];
  if (link) header = found;
  if (!__syncthreads_and(ready)) return blocked(watch, polls, task, ready ? nullptr : link);

  Sweep sweep = {ends, step.sources, count};
  sweep.pre = task.scaling == PRE ? step.pre : NO_PRE,
  sweep.post = task.scaling == POST && step.post;
  sweep.op = task.op, sweep.scalar = task.scalar;
  if (threadIdx.x == blockDim.x - 1) sweeping = {task.bytes, task.call, watch.steps};
  const bool copies = step.sources == 1 && sweep.pre == NO_PRE && !sweep.post;

#pragma unroll 1
  for (u32 piece = 0; piece < step.span; piece++) {
    const u32 first_piece = lane.repetition * step.span;
    Chunk chunk(task.geometry, program.block(step.first_block + first_piece + piece), lane.round);
    End end = {0, 0, SIMPLE};
    if (link) {
      if (sink && piece == 0) {
        header = plan_slice(queue, step, *link, chunk);
        if (header.wire != SIMPLE) post_header(*link, header);
      }
      u32 offset = piece * task.geometry.chunk;
      end = slot_end(program, *link, header.wire);
      end.address += header.wire == LL ? 2 * offset : offset;
      if (header.lent) end = {header.lent + offset, 0, sink && !link->drains ? SKIPPED : SIMPLE};
      end.peer = link->peer;
      if (chunk.bytes) header.length = offset + chunk.bytes;
    } else if (operand.place == SCRATCH) {
      end.address = program.scratch + (operand.index + first_piece + piece) * task.geometry.chunk;
    } else if (mine) {
      end.address = chunk.in(task, operand.place);
      // In place, a copy from the input to the output has nothing to do.
      if (sink && copies && program.operand(step.first_operand).place == INPUT &&
          end.address == chunk.in(task, INPUT)) {
        end.wire = SKIPPED;
      }
    }
    if (mine) ends[threadIdx.x] = end;
    sweep.plain =
        __syncthreads_and(end.wire == SKIPPED || (end.wire == SIMPLE && end.address % PACK == 0));
    sweep.lines = task.protocol == LL128 && !sweep.plain;
    sweep.bytes = chunk.bytes;
    bool needed = __syncthreads_or(mine && sink && end.wire != SKIPPED);
    if (__syncthreads_or(needed && !sweep_chunk(sweep, task.type))) return ABORTED;
  }

  // What was read of a loan that has been recalled is not passed on, and the step never ends.
  if (task.protocol == SIMPLE) {
    bool borrows = link && !sink && header.lent;
    if (borrows) release();
    if (__syncthreads_or(borrows && is_recalled(*link, header))) return BLOCKED;
  }
  if (link) {
    if (!sink) give_back(program, *link, header.wire);
    else if (header.wire == SIMPLE) release(), post_header(*link, header);
    global<u64>(link->counter) = ++link->position;
    if (sink && (header.lent || link->drains)) link->lent = link->position;
  }
  if (threadIdx.x == blockDim.x - 1) {
    Lane next = lane;
    if (++next.repetition == step.repeat) next.repetition = 0, next.step++;
    if (next.step == next.end_step) next.step = next.first_step, next.round++;
    if (next.round == task.geometry.rounds) queue.running--;
    lane = next;
  }
  __syncthreads();
  return moved(watch);
}

// Ends a task whose lanes are done, once peers have read all that it lent them and proxies have
// sent all that it gave them.
INLINE Outcome try_finish(Queue& queue, Watch& watch) {
  Program& program = *queue.program;
  const Link* awaited = nullptr;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < program.links; i += blockDim.x) {
    const Link& link = program.link(i);
    if (link.lent && acquire(link.credit) < link.lent) awaited = &link;
  }
  if (__syncthreads_or(awaited != nullptr)) return blocked(watch, 1, queue.task, awaited);
  if (threadIdx.x == 0) queue.program = nullptr, queue.due = queue.task.next;
  __syncthreads();
  return moved(watch);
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
  // The block's word: its first task, its number of queues, and its report.
  const u64 word = work_word(launch, blockIdx.x);
  const u32 count = u16(word >> 32), room = PROGRAM_WORDS / count;
#pragma unroll 1
  for (u32 i = threadIdx.x; i < count; i += blockDim.x)
    queues[i].program = nullptr, queues[i].due = u32(word) + i * TASK_WORDS;
  if (threadIdx.x == 0) mismatched = 0, reporter = word >> 48;
  __syncthreads();

  Watch watch = {};
#pragma unroll 1
  for (u32 live = count, index = 0; live > 0; index = index + 1 == count ? 0 : index + 1) {
    Queue& queue = queues[index];
    if (queue.due) begin(launch, queue, programs + index * room, room);
    if (!queue.program) continue;
#pragma unroll 1
    for (u32 number = 0; number < queue.program->lanes; number++) {
      Lane& lane = queue.program->lane(number);
      if (lane.round == queue.task.geometry.rounds) continue;
      // A lane that is alone can afford to wait where it is.
      u32 polls = live == 1 && queue.running == 1 ? PATIENCE : 1;
      if (try_step(queue, lane, watch, polls) == ABORTED) return abandon(count);
    }
    if (queue.running > 0) continue;
    const bool last = queue.task.next == 0;
    Outcome outcome = try_finish(queue, watch);
    if (outcome == ABORTED) return abandon(count);
    live -= outcome == MOVED && last;
  }
}

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) ferrule_walk(const Launch launch) {
  walk(launch);
  // Tells the host that it may write another work list here.
  if (launch.spilled && threadIdx.x == 0) post(launch.spilled + 8 * u64(gridDim.x + blockIdx.x), 1);
}

// Writes a pattern the way that data will travel, for the memory's owner to check.
extern "C" __global__ void ferrule_prove(const Proof proof) {
  describe_layout();
  store(proof.address + threadIdx.x * PACK,
        {proof.token + 2 * threadIdx.x, proof.token + 2 * threadIdx.x + 1});
}
