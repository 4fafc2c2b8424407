// A small one-shot sum under LL, with nothing to interpret: a pack to a thread, one round.
//
// On the wire it is that schedule's walk, so the peers may be running either. It takes the
// schedule's program only for its links, which are the sends and then, in rank order, the receives.
// Every warp reads them for itself, lane i link i, and the block's last warp keeps the books.
#pragma once
#include "fifo.cuh"
#include "work.cuh"

// What a warp knows of the call, and this lane of its link.
struct Express {
  Program program;
  Link link;
  u64 calls;
  u32 peers, rank;

  INLINE static u32 lane() { return threadIdx.x % 32; }
  INLINE static bool is_clerk() { return blockDim.x - threadIdx.x <= 32; }
  INLINE bool sends() const { return lane() < peers; }
  INLINE bool receives() const { return lane() - peers < peers; }
  // The lane that receives from `source`, which is another rank.
  INLINE u32 lane_of(u32 source) const { return peers + source - (source > rank); }

  INLINE Express(const Task& task, u32 channel) : peers(task.express >> 4), rank(task.express & 15) {
    const u64 cache = program_in(task.cache, task, channel);
    const u64 own = cache + sizeof(Program) + sizeof(Lane) + min(lane(), 2 * peers - 1) * sizeof(Link);
#pragma unroll 1
    for (;; fill_cache(task, channel)) {
      program = load_as<Program>(cache), link = load_as<Link, 3>(own);
      if (!__syncthreads_or(program.status == 0)) break;
    }
    status = program.status, reporter = channel;
    if (is_clerk()) mismatched = 0;
    link.position = peek(link.counter), calls = peek(program.calls);
    if (sends()) link.credited = acquire(link.credit);
  }
};

// False if it met an abort, as is the next.
INLINE bool await_room(Express& express, const Position& position) {
  Link& link = express.link;
#pragma unroll 1
  for (u32 since = now();;) {
    const bool full = express.sends() && !has_room(link);
    if (!__any_sync(WARP, full)) return true;
    if (full) link.credited = acquire(link.credit);
    if (__any_sync(WARP, full && gives_up(since, position, link.peer))) return false;
  }
}

// Waits for each peer's pack, if this thread `has_data`; the clerk, for each header too.
INLINE bool await_packs(const Express& express, const Position& position, u64 slot, u32 flag,
                        bool has_data, Pack* packs) {
  u64 addresses[EXPRESS_RANKS];
  u32 flags[EXPRESS_RANKS];
  for (u32 source = 0; source < EXPRESS_RANKS; source++) {
    addresses[source] =
        __shfl_sync(WARP, slot, express.lane_of(source)) + ll_offset(threadIdx.x * PACK);
    flags[source] = __shfl_sync(WARP, flag, express.lane_of(source));
  }
  const u32 awaited = has_data ? ((2 << express.peers) - 1) & ~(1 << express.rank) : 0;
  bool lacks_header = express.is_clerk() && express.receives();
#pragma unroll 1
  for (u32 since = now();;) {
    Pack rest[EXPRESS_RANKS] = {};
    for (u32 source = 0; source < EXPRESS_RANKS; source++) {
      const bool wanted = awaited >> source & 1;
      peek_pack_if(wanted, addresses[source], packs[source]);
      peek_pack_if(wanted, addresses[source] + LL_APART, rest[source]);
    }
    u32 late = NOBODY;
    if (lacks_header) {
      const u64 address = header_of(express.link);
      const Header header = {peek_pack(address), peek_pack(address + PACK)};
      lacks_header = !header.has(tag_of(express.link)) || !header.is_of(position, express.link);
      if (lacks_header) late = express.link.peer;
    }
    for (u32 source = 0; source < EXPRESS_RANKS; source++)
      if (!unpack_ll(packs[source], rest[source], flags[source]) && awaited >> source & 1) late = source;
    if (late == NOBODY) return true;
    if (gives_up(since, position, late)) return false;
  }
}

template <class Format>
INLINE Pack sum(Format format, const Express& express, Pack own, const Pack* packs) {
  float total[Format::COUNT], values[Format::COUNT];
  for (u32 source = 0; source < EXPRESS_RANKS && source <= express.peers; source++) {
    format.widen(source == express.rank ? own : packs[source], values);
    for (u32 i = 0; i < Format::COUNT; i++)
      total[i] = source == 0 ? values[i] : format.add(total[i], values[i]);
  }
  return format.narrow(total);
}

INLINE void express(const Launch& launch) {
  const Heads heads(launch);
  Task task;
  for (u32 i = 0; i < TASK_WORDS; i++)
    reinterpret_cast<u64*>(&task)[i] = launch.words[heads.collectives + i];
  const u32 range = task.geometry.end, start = heads.block * range, offset = threadIdx.x * PACK;
  const int chunk = min(int(task.geometry.total - start), int(range));
  const u32 bytes = max(min(chunk - int(offset), int(PACK)), 0);
  const Pack own = load_part(task.input + start + offset, bytes);

  Express express(task, heads.block);
  const Link& link = express.link;
  const Position position = {task.bytes, task.call | express.calls << SEQUENCE_SHIFT, 0};
  const u64 slot = slot_address(express.program, link, LL);
  const u32 flag = flag_of(express.program, link, LL);
  Pack packs[EXPRESS_RANKS] = {};
  bool arrived = await_room(express, position);
  if (arrived) {
    if (express.is_clerk() && express.sends()) {
      post_header(header_of(link), {Header::print_of(position.bytes, position.call, tag_of(link)),
                                    Header::rest_of(position.call, 0, LL, max(chunk, 0), tag_of(link))});
    }
#pragma unroll 1
    for (u32 lane = 0; lane < express.peers; lane++) {
      const u64 address = __shfl_sync(WARP, slot, lane) + ll_offset(offset);
      const u32 mark = __shfl_sync(WARP, flag, lane);
      if (bytes) send_ll(address, mark, own);
    }
    arrived = await_packs(express, position, slot, flag, bytes, packs);
  }
  if (__syncthreads_or(!arrived)) return;

  if (express.is_clerk() && express.lane() < 2 * express.peers) {
    if (express.receives() && is_due_for_wipe(link)) wipe(express.program, slot), release();
    if (express.receives()) post(link.credit, link.position + 1);
    global<u64>(link.counter) = link.position + 1;
    if (express.lane() == 0) global<u64>(express.program.calls) = express.calls + 1;
  }
  const Pack result = task.type == F32    ? sum(Float32{}, express, own, packs)
                      : task.type == BF16 ? sum(Float16<true>{}, express, own, packs)
                                          : sum(Float16<false>{}, express, own, packs);
  store_part(task.output + start + offset, bytes, result);
}
