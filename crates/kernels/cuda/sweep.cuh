// One sweep of a block over a step's chunks: receive, reduce and send, fused.
#pragma once
#include "formats.cuh"
#include "report.cuh"

// What an end tells about the sweep as a whole.
enum Trait : u8 {
  // It is a sink that must be written.
  NEEDED = 1,
  // It is unaligned, or carries LL.
  AWKWARD = 2,
  // Threads are to be dealt out in LL128's lines: seven packs, then a flag.
  LINES = 4,
  // It ends within a pack.
  RAGGED = 8,
};

// A source or a sink, located.
struct alignas(16) End {
  u64 address;
  // The length of its chunk.
  u32 bytes;
  // A `Protocol`, of which SIMPLE is plain memory; or SKIPPED.
  u16 wire, traits;
  // What marks this slice's lines, under LL and LL128.
  u64 flag;
  // The rank that a connection leads to.
  u32 peer;
};
// A sink that needs no copy: the peer reads the result where it lies, or it is there already.
constexpr u32 SKIPPED = 3;

// What to do with the ends. A fan has `width` of them for each of its copies.
struct alignas(16) Recipe {
  u8 count, sources, width, fan;
  // The source to scale, or NO_PRE; and whether to divide the result.
  u8 pre;
  bool post;
  Operator op;
  Type type;
  // No chunk is longer.
  u32 bytes;
  u32 inverse;
};

// The step that is being swept.
__shared__ End ends[MAX_OPERANDS];
__shared__ Recipe sweeping;
__shared__ u64 scalar;
__shared__ Position position;

// Warps take turns at the parts of a fan's copies, so that all its links are busy at once.
struct Turn {
  u32 part;
  const End* ends;

  INLINE Turn(const Recipe& recipe, u32 number) : part(__umulhi(2 * number, recipe.inverse)) {
    this->ends = ::ends + (number - part * recipe.fan) * recipe.width;
  }
};

// LL spreads a pack over four words, each with 4 bytes of data under the flag. The first two and
// the last two are a line apart, so that a warp's access fills whole lines.
constexpr u32 LL_APART = 128;
INLINE u32 ll_offset(u32 offset) { return offset + offset / LL_APART * LL_APART; }

INLINE bool unpack_ll(Pack& pack, Pack rest, u32 flag) {
  u64 mark = u64(flag) << 32;
  u64 others = (pack.low ^ mark) | (pack.high ^ mark) | (rest.low ^ mark) | (rest.high ^ mark);
  pack = {u32(pack.low) | pack.high << 32, u32(rest.low) | rest.high << 32};
  return others >> 32 == 0;
}

INLINE void send_ll(u64 address, u32 flag, Pack pack) {
  u64 mark = u64(flag) << 32;
  post_pack(address, {mark | u32(pack.low), mark | pack.low >> 32});
  post_pack(address + LL_APART, {mark | u32(pack.high), mark | pack.high >> 32});
}

// LL128 counts on a converged warp's 128 bytes crossing NVLink as one, which PTX does not promise.
constexpr u32 WARP = 0xffffffff;
INLINE bool carries_flag() { return threadIdx.x % 8 == 7; }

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

  INLINE void take(const Recipe& recipe, u32 source, const Pack* packs) {
    Value values[ALL];
    for (u32 p = 0; p < PACKS; p++) format.widen(packs[p], values + p * COUNT);
    if constexpr (SCALES<Format>) {
      if (source == recipe.pre) {
        for (u32 i = 0; i < ALL; i++)
          values[i] = format.multiply(values[i], format.from_bits(scalar));
        // Rounded as if it had been sent first, so that a result does not depend on who scales.
        for (u32 p = 0; p < PACKS; p++)
          format.widen(format.narrow(values + p * COUNT), values + p * COUNT);
      }
    }
    if (source == 0)
      for (u32 i = 0; i < ALL; i++) total[i] = values[i];
    else if (recipe.op == SUM)
      for (u32 i = 0; i < ALL; i++) total[i] = format.add(total[i], values[i]);
    else if (recipe.op == PROD)
      for (u32 i = 0; i < ALL; i++) total[i] = format.multiply(total[i], values[i]);
    else if (recipe.op == MAX)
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
template <class Format>
constexpr bool COPIES = false;
template <>
constexpr bool COPIES<Bits> = true;

INLINE bool is_copy(const Recipe& recipe) {
  return recipe.sources == 1 && recipe.pre == NO_PRE && !recipe.post;
}

// Calls `work` with the step's format.
template <class Work>
INLINE void in_format(const Recipe& recipe, Work work) {
  const Type type = recipe.type;
  const bool unscaled = recipe.pre == NO_PRE && !recipe.post;
  if (type == F32) return work(Float32{});
  if (type == BF16 && unscaled && Packed16<true>::suits(recipe.op, recipe.sources))
    return work(Packed16<true>{});
  if (type == F16 && unscaled && Packed16<false>::suits(recipe.op, recipe.sources))
    return work(Packed16<false>{});
  if (type == BF16) return work(Float16<true>{});
  if (type == F16) return work(Float16<false>{});
  if (type == F64) return work(Float64{});
  if (type <= U8) return work(Integer<u32, 8>(type == I8));
  if (type <= U32) return work(Integer<u32, 32>(type == I32));
  if (type <= U64) return work(Integer<u64, 64>(type == I64));
  work(Float8{{}, type == E4M3});
}

// A thread's share of `PACKS` consecutive parts of a chunk, a part being what a warp moves at once.
// Under LL128, a part's 28 packs take 32 places on the wire.
template <u32 PACKS, bool LINES>
struct Tile {
  static constexpr int WIRE = 32 * PACK, PART = LINES ? 28 * PACK : WIRE, BYTES = PART * PACKS;
  u32 offset, wire_offset;
  // The bytes from there on.
  int limit, wire_limit;

  INLINE Tile(u32 number, u32 bytes) {
    const u32 lane = threadIdx.x % 32;
    offset = number * BYTES + (LINES ? lane - lane / 8 : lane) * PACK;
    limit = LINES && carries_flag() ? 0 : int(bytes / PACK * PACK - offset);
    wire_offset = number * WIRE * PACKS + lane * PACK;
    wire_limit = (int((bytes + PART - 1) / PART) - int(number * PACKS)) * WIRE;
  }

  INLINE void load(const End& end, Pack* packs) const {
    if (!LINES || end.wire != LL128) return load_run<PACKS, PART>(limit, end.address + offset, packs);
    __syncwarp();
    for (u32 p = 0; p < PACKS; p++)
      peek_pack_if(int(p) * WIRE < wire_limit, end.address + wire_offset + p * WIRE, packs[p]);
  }

  // Whether a line that was loaded is not yet this slice's.
  INLINE bool lacks(const End& end, const Pack* packs) const {
    bool stale = false;
    for (u32 p = 0; p < PACKS; p++) stale |= int(p) * WIRE < wire_limit && packs[p].high != end.flag;
    return stale && end.wire == LL128 && carries_flag();
  }

  // Loads a source, and the next if there are `two`. False if it met an abort.
  INLINE bool receive(const End* ends, bool two, Pack* packs, Pack* next) const {
#pragma unroll 1
    for (u32 polls = 1, since = 0;; polls++) {
      load(ends[0], packs);
      if (two) load(ends[1], next);
      if (!LINES) return true;
      const bool first = lacks(ends[0], packs), late = first || (two && lacks(ends[1], next));
      if (!__any_sync(WARP, late)) return true;
      if (polls % PATIENCE != 0) continue;
      if (__any_sync(WARP, late && gives_up(since, position, ends[!first].peer))) return false;
    }
  }

  INLINE void store(const End& end, const Pack* packs) const {
    if (LINES && end.wire == LL128) {
      __syncwarp();
      for (u32 p = 0; p < PACKS; p++) {
        const Pack pack = {packs[p].low, carries_flag() ? end.flag : packs[p].high};
        post_pack_if(int(p) * WIRE < wire_limit, end.address + wire_offset + p * WIRE, pack);
      }
    } else if (end.wire != SKIPPED) {
      store_run<PACKS, PART>(limit, end.address + offset, packs);
    }
  }
};

// The hot loop, for all whole packs of aligned memory. Each thread has up to eight loads in flight:
// `PACKS` of each of two sources, or all of a copy's one. False if it met an abort.
template <u32 PACKS, bool LINES, class Format>
INLINE bool sweep_tiles(const Recipe& recipe, Format format) {
  using Shape = Tile<PACKS, LINES>;
  const u32 turns = (recipe.bytes + Shape::BYTES - 1) / Shape::BYTES * recipe.fan;
#pragma unroll 1
  for (u32 number = threadIdx.x / 32; number < turns; number += blockDim.x / 32) {
    const Turn turn(recipe, number);
    const Shape tile(turn.part, turn.ends[0].bytes);
    if (recipe.width == 2 && turn.ends[1].wire == SKIPPED) continue;
    Pack packs[PACKS] = {}, next[PACKS] = {};
    if constexpr (COPIES<Format>) {
      if (!tile.receive(turn.ends, false, packs, next)) return false;
    } else {
      Reduction<Format, PACKS> reduction(format);
#pragma unroll 1
      for (u32 source = 0; source < recipe.sources; source++) {
        if (source % 2 == 0) {
          if (!tile.receive(turn.ends + source, source + 1 < recipe.sources, packs, next)) return false;
        } else {
          for (u32 p = 0; p < PACKS; p++) packs[p] = next[p];
        }
        reduction.take(recipe, source, packs);
      }
      for (u32 p = 0; p < PACKS; p++) packs[p] = reduction.result(p);
    }
#pragma unroll 1
    for (u32 sink = recipe.sources; sink < recipe.width; sink++) tile.store(turn.ends[sink], packs);
  }
  return true;
}

// Sources whose packs a thread asks for before it looks at any.
constexpr u32 AT_ONCE = 4;

// Where one thread's pack lies: its place on LL128's wire, its offset in the chunk, and its length.
struct Spot {
  u32 place, offset, bytes;
};

// Waits for a pack of each of up to `MOST` sources. False if it met an abort.
template <u32 MOST>
INLINE bool receive(const End* ends, u32 count, Spot spot, bool lines, Pack* packs) {
#pragma unroll 1
  for (u32 polls = 1, since = 0;; polls++) {
    Pack rest[MOST] = {};
    for (u32 i = 0; i < MOST && i < count; i++) {
      const End& end = ends[i];
      if (end.wire == SIMPLE) {
        packs[i] = load_part(end.address + spot.offset, spot.bytes);
      } else if (end.wire == LL) {
        packs[i] = peek_pack(end.address + ll_offset(spot.offset));
        rest[i] = peek_pack(end.address + ll_offset(spot.offset) + LL_APART);
      } else {
        __syncwarp();
        packs[i] = peek_pack(end.address + spot.place * PACK);
      }
    }
    const End* late = nullptr;
    for (u32 i = 0; i < MOST && i < count; i++) {
      const End& end = ends[i];
      if (end.wire == LL ? !unpack_ll(packs[i], rest[i], end.flag)
                         : end.wire == LL128 && carries_flag() && packs[i].high != end.flag)
        late = &end;
    }
    if (lines ? !__any_sync(WARP, late != nullptr) : !late) return true;
    if (polls % PATIENCE != 0) continue;
    // The sender may have died after posting its header.
    bool stops = late && gives_up(since, position, late->peer);
    if (lines ? __any_sync(WARP, stops) : stops) return false;
  }
}

// A running result of one pack, in whichever format.
struct Partial {
  u32 words[16];
};

// Adds `count` packs, from source `first` on. After the last source the result is in `packs[0]`.
template <class Format>
INLINE void reduce(const Recipe& recipe, Format format, u32 first, u32 count, Partial& partial,
                   Pack* packs) {
  Reduction<Format, 1> reduction(format);
  memcpy(reduction.total, &partial, sizeof reduction.total);
#pragma unroll 1
  for (u32 source = first; source < first + count; source++) {
    reduction.take(recipe, source, packs);
    for (u32 i = 1; i < AT_ONCE; i++) packs[i - 1] = packs[i];
  }
  memcpy(&partial, reduction.total, sizeof reduction.total);
  if (recipe.post) reduction.divide(scalar);
  packs[0] = reduction.result(0);
}

// A pack to a thread, for flags among the data, unaligned ends and small chunks; or, if the chunks
// have been `tiled`, for their last bytes alone.
INLINE bool sweep_packs(const Recipe& recipe, bool lines, bool tiled) {
  // LL128 sends whole warps: 28 packs in 32 places.
  const u32 parts = tiled ? 1 : lines ? (recipe.bytes + 447) / 448 : (recipe.bytes + 511) / 512;
#pragma unroll 1
  for (u32 number = threadIdx.x / 32; number < parts * recipe.fan; number += blockDim.x / 32) {
    const Turn turn(recipe, number);
    const u32 bytes = turn.ends[0].bytes;
    const u32 place = (tiled ? bytes / PACK : turn.part * 32) + threadIdx.x % 32;
    const u32 offset = (lines ? place - place / 8 : place) * PACK;
    if ((lines ? turn.part * 448 : offset) >= bytes) continue;
    const bool idle = offset >= bytes || (lines && carries_flag());
    const Spot spot = {place, offset, idle ? 0 : min(PACK, bytes - offset)};
    Pack packs[AT_ONCE] = {};
    if (is_copy(recipe)) {
      if (!receive<1>(turn.ends, 1, spot, lines, packs)) return false;
    } else {
      Partial partial = {};
#pragma unroll 1
      for (u32 first = 0; first < recipe.sources; first += AT_ONCE) {
        u32 count = min(AT_ONCE, recipe.sources - first);
        if (!receive<AT_ONCE>(turn.ends + first, count, spot, lines, packs)) return false;
        in_format(recipe, [&](auto format) { reduce(recipe, format, first, count, partial, packs); });
      }
    }
#pragma unroll 1
    for (u32 sink = recipe.sources; sink < recipe.width; sink++) {
      const End end = turn.ends[sink];
      if (end.wire == LL) send_ll(end.address + ll_offset(offset), end.flag, packs[0]);
      else if (end.wire == SIMPLE) store_part(end.address + offset, spot.bytes, packs[0]);
      else if (end.wire == LL128) send_ll128(end.address + place * PACK, end.flag, packs[0]);
    }
  }
  return true;
}

// False if this thread met an abort. It has then sent nothing that it did not truly receive.
INLINE bool sweep() {
  const Recipe recipe = sweeping;
  u32 traits = 0;
#pragma unroll 1
  for (u32 i = threadIdx.x % 32; i < recipe.count; i += 32) traits |= ends[i].traits;
  if (!__any_sync(WARP, traits & NEEDED)) return true;
  const bool lines = __any_sync(WARP, traits & LINES), ragged = __any_sync(WARP, traits & RAGGED);
  bool tiled = !__any_sync(WARP, traits & AWKWARD) && !recipe.post && !(lines && ragged) &&
               recipe.bytes * recipe.fan > blockDim.x * PACK;
  bool whole = true;
  if (tiled && is_copy(recipe)) {
    whole = lines ? sweep_tiles<4, true>(recipe, Bits{}) : sweep_tiles<8, false>(recipe, Bits{});
  } else if (tiled) {
    in_format(recipe, [&](auto format) {
      // Sixteen values a pack already fill the registers.
      if constexpr ((decltype(format)::COUNT) >= 16) tiled = false;
      else if (lines) whole = sweep_tiles<4, true>(recipe, format);
      else sweep_tiles<4, false>(recipe, format);
    });
  }
  return tiled && !ragged ? whole : sweep_packs(recipe, lines, tiled);
}
