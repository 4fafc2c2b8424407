// One sweep of a block over one chunk: receive, reduce and send, fused.
#pragma once
#include "formats.cuh"
#include "report.cuh"

// A source or a sink, located.
struct End {
  u64 address;
  // What marks this slice's lines, under LL and LL128.
  u64 flag;
  // A `Protocol`, of which SIMPLE is plain memory; or SKIPPED.
  u32 wire;
  // The rank that a connection leads to.
  u32 peer;
};
// A sink that needs no copy: the peer reads the result where it lies, or it is there already.
constexpr u32 SKIPPED = 3;

struct Sweep {
  const End* ends;
  u32 sources, count;
  u32 bytes;
  // The source to scale, or NO_PRE; and whether to divide the result.
  u32 pre;
  bool post;
  Operator op;
  u64 scalar;
  // Whether every end is aligned plain memory.
  bool plain;
  // Whether threads are dealt out in LL128's lines: seven packs, then a flag.
  bool lines;
};

// That of the step that is being swept.
__shared__ Position sweeping;

// For a thread that has long waited for a flag: its sender may have died after posting the header.
INLINE bool gives_up(u32 peer) {
  report_wait(sweeping, peer);
  return aborted(status);
}

// LL spreads a pack over four words, each with 4 bytes of data under the flag.
INLINE bool receive_ll(u64 address, u32 flag, u32 peer, Pack& pack) {
  for (u32 polls = 1;; polls++) {
    Pack a = peek_pack(address), b = peek_pack(address + PACK);
    pack = {u32(a.low) | a.high << 32, u32(b.low) | b.high << 32};
    u64 expected = u64(flag) << 32;
    if (((a.low ^ expected) | (a.high ^ expected) | (b.low ^ expected) | (b.high ^ expected)) >>
            32 ==
        0)
      return true;
    if (polls % PATIENCE == 0 && gives_up(peer)) return false;
  }
}

INLINE void send_ll(u64 address, u32 flag, Pack pack) {
  u64 mark = u64(flag) << 32;
  post_pack(address, {mark | u32(pack.low), mark | pack.low >> 32});
  post_pack(address + PACK, {mark | u32(pack.high), mark | pack.high >> 32});
}

// LL128 counts on a converged warp's 128 bytes crossing NVLink as one, which PTX does not promise.
constexpr u32 WARP = 0xffffffff;
INLINE bool carries_flag() { return threadIdx.x % 8 == 7; }

INLINE bool receive_ll128(u64 address, u64 flag, u32 peer, Pack& pack) {
  for (u32 polls = 1;; polls++) {
    __syncwarp();
    pack = peek_pack(address);
    if (!__any_sync(WARP, carries_flag() && pack.high != flag)) return true;
    if (polls % PATIENCE == 0 && __any_sync(WARP, gives_up(peer))) return false;
  }
}

INLINE void send_ll128(u64 address, u64 flag, Pack pack) {
  pack.high = carries_flag() ? flag : pack.high;
  __syncwarp();
  post_pack(address, pack);
}

// The running result of `PACKS` packs of one thread.
template <class Format, u32 PACKS>
struct Reduction {
  using Value = typename Format::Value;
  static constexpr u32 COUNT = Format::COUNT, ALL = COUNT * PACKS;
  Format format;
  // Left unset, the registers of every format would count as live across the whole kernel.
  Value total[ALL] = {};

  INLINE explicit Reduction(Format format) : format(format) {}

  INLINE void take(const Sweep& sweep, u32 source, const Pack* packs) {
    Value values[ALL];
    for (u32 p = 0; p < PACKS; p++) format.widen(packs[p], values + p * COUNT);
    if constexpr (SCALES<Format>) {
      if (source == sweep.pre) {
        for (u32 i = 0; i < ALL; i++)
          values[i] = format.multiply(values[i], format.from_bits(sweep.scalar));
        // Rounded as if it had been sent first, so that a result does not depend on who scales.
        for (u32 p = 0; p < PACKS; p++)
          format.widen(format.narrow(values + p * COUNT), values + p * COUNT);
      }
    }
    if (source == 0)
      for (u32 i = 0; i < ALL; i++) total[i] = values[i];
    else if (sweep.op == SUM)
      for (u32 i = 0; i < ALL; i++) total[i] = format.add(total[i], values[i]);
    else if (sweep.op == PROD)
      for (u32 i = 0; i < ALL; i++) total[i] = format.multiply(total[i], values[i]);
    else if (sweep.op == MAX)
      for (u32 i = 0; i < ALL; i++) total[i] = format.greater(total[i], values[i]);
    else
      for (u32 i = 0; i < ALL; i++) total[i] = format.lesser(total[i], values[i]);
  }
  INLINE void divide(u32 ranks) {
    if constexpr (SCALES<Format>)
      for (u32 i = 0; i < ALL; i++) total[i] = format.divide(total[i], ranks);
  }
  INLINE Pack result(u32 p) const { return format.narrow(total + p * COUNT); }
};

// With one source and no scaling, bits pass unchanged whatever their type.
struct Bits {};

template <u32 PACKS>
struct Reduction<Bits, PACKS> {
  Pack total[PACKS] = {};

  INLINE explicit Reduction(Bits) {}
  INLINE void take(const Sweep&, u32, const Pack* packs) {
    for (u32 p = 0; p < PACKS; p++) total[p] = packs[p];
  }
  INLINE void divide(u32) {}
  INLINE Pack result(u32 p) const { return total[p]; }
};

// The hot loop: `tiles` times, each thread takes `PACKS` packs of each source, all in flight
// together with those of the next source.
template <u32 PACKS, class Format>
INLINE void sweep_tiles(const Sweep& sweep, Format format, u32 tiles) {
  // A warp's packs are consecutive, so that their offsets are constants.
  constexpr u32 STRIDE = 32 * PACK, TILE = STRIDE * PACKS;
#pragma unroll 1
  for (u32 tile = threadIdx.x / 32; tile < tiles; tile += blockDim.x / 32) {
    u32 offset = tile * TILE + threadIdx.x % 32 * PACK;
    Reduction<Format, PACKS> reduction(format);
    Pack now[PACKS], next[PACKS] = {};
    u64 address = sweep.ends[0].address + offset;
    for (u32 p = 0; p < PACKS; p++) now[p] = load(address + p * STRIDE);
#pragma unroll 1
    for (u32 source = 0;; source++) {
      bool last = source + 1 == sweep.sources;
      if (!last) {
        address = sweep.ends[source + 1].address + offset;
        for (u32 p = 0; p < PACKS; p++) next[p] = load(address + p * STRIDE);
      }
      reduction.take(sweep, source, now);
      if (last) break;
      for (u32 p = 0; p < PACKS; p++) now[p] = next[p];
    }
    for (u32 p = 0; p < PACKS; p++) now[p] = reduction.result(p);
#pragma unroll 1
    for (u32 sink = sweep.sources; sink < sweep.count; sink++) {
      if (sweep.ends[sink].wire == SKIPPED) continue;
      address = sweep.ends[sink].address + offset;
      for (u32 p = 0; p < PACKS; p++) store(address + p * STRIDE, now[p]);
    }
  }
}

// Everything else, from pack `first` on: flags among the data, unaligned ends, the last bytes.
template <class Format>
INLINE bool sweep_packs(const Sweep& sweep, Format format, u32 first) {
  u32 packs = (sweep.bytes + PACK - 1) / PACK;
  // LL128 sends whole warps: 28 packs in 32 places.
  u32 places = sweep.lines ? (packs + 27) / 28 * 32 : packs;
#pragma unroll 1
  for (u32 place = first + threadIdx.x; place < places; place += blockDim.x) {
    u32 offset = (sweep.lines ? place - place / 8 : place) * PACK;
    bool idle = offset >= sweep.bytes || (sweep.lines && carries_flag());
    u32 bytes = idle ? 0 : min(PACK, sweep.bytes - offset);
    Reduction<Format, 1> reduction(format);
    Pack pack = {};
#pragma unroll 1
    for (u32 source = 0; source < sweep.sources; source++) {
      End end = sweep.ends[source];
      if (end.wire == SIMPLE) pack = load_part(end.address + offset, bytes);
      else if (end.wire == LL) {
        if (!receive_ll(end.address + 2 * offset, end.flag, end.peer, pack)) return false;
      } else if (!receive_ll128(end.address + place * PACK, end.flag, end.peer, pack))
        return false;
      reduction.take(sweep, source, &pack);
    }
    if (sweep.post) reduction.divide(sweep.scalar);
    pack = reduction.result(0);
#pragma unroll 1
    for (u32 sink = sweep.sources; sink < sweep.count; sink++) {
      End end = sweep.ends[sink];
      if (end.wire == SIMPLE) store_part(end.address + offset, bytes, pack);
      else if (end.wire == LL) send_ll(end.address + 2 * offset, end.flag, pack);
      else if (end.wire == LL128) send_ll128(end.address + place * PACK, end.flag, pack);
    }
  }
  return true;
}

// `PACKS` is 0 for the formats whose sixteen values a pack already fill the registers.
template <u32 PACKS, class Format>
INLINE bool sweep_as(const Sweep& sweep, Format format) {
  u32 done = 0;
  if constexpr (PACKS > 0) {
    if (sweep.plain && !sweep.post) {
      u32 tiles = sweep.bytes / (32 * PACK * PACKS);
      sweep_tiles<PACKS>(sweep, format, tiles);
      done = tiles * 32 * PACKS;
    }
  }
  return sweep_packs(sweep, format, done);
}

// False if this thread met an abort. It has then sent nothing that it did not truly receive.
INLINE bool sweep_chunk(const Sweep& sweep, Type type) {
  const bool unscaled = sweep.pre == NO_PRE && !sweep.post;
  if (sweep.sources == 1 && unscaled) return sweep_as<8>(sweep, Bits{});
  if (type == F32) return sweep_as<4>(sweep, Float32{});
  if (type == BF16 && unscaled && Packed16<true>::suits(sweep.op, sweep.sources))
    return sweep_as<4>(sweep, Packed16<true>{});
  if (type == F16 && unscaled && Packed16<false>::suits(sweep.op, sweep.sources))
    return sweep_as<4>(sweep, Packed16<false>{});
  if (type == BF16) return sweep_as<4>(sweep, Float16<true>{});
  if (type == F16) return sweep_as<4>(sweep, Float16<false>{});
  if (type == F64) return sweep_as<4>(sweep, Float64{});
  if (type <= U8) return sweep_as<0>(sweep, Integer<u32, 8>(type == I8));
  if (type <= U32) return sweep_as<4>(sweep, Integer<u32, 32>(type == I32));
  if (type <= U64) return sweep_as<4>(sweep, Integer<u64, 64>(type == I64));
  return sweep_as<0>(sweep, Float8{{}, type == E4M3});
}
