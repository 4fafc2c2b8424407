// Every way in which the kernels touch global memory. Peers may be other GPUs or the host, so all
// ordering has system scope.
#pragma once
#include "layout.cuh"

// What one thread moves in one access.
struct alignas(16) Pack {
  u64 low, high;
};
constexpr u32 PACK = sizeof(Pack);

// Ordinary accesses. They see a peer's data only after an acquire and a barrier.

INLINE Pack load(u64 address) {
  Pack pack;
  asm volatile("ld.global.v2.u64 {%0, %1}, [%2];" : "=l"(pack.low), "=l"(pack.high) : "l"(address));
  return pack;
}

INLINE void store(u64 address, Pack pack) {
  asm volatile("st.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(pack.low), "l"(pack.high));
}

// The first `PACKS` packs of a structure.
template <class T, u32 PACKS = sizeof(T) / PACK>
INLINE T load_as(u64 address) {
  T value = {};
  for (u32 i = 0; i < PACKS; i++) {
    const Pack pack = load(address + i * PACK);
    memcpy(reinterpret_cast<Pack*>(&value) + i, &pack, PACK);
  }
  return value;
}

// As `load`, at `address + SKIP`, if `SKIP` is below `limit`. Predicates, unlike branches, leave
// a run of loads in flight together.
template <int SKIP>
INLINE void load_below(int limit, u64 address, Pack& pack) {
  asm volatile(
      "{ .reg .pred p; setp.gt.s32 p, %3, %4; @p ld.global.v2.u64 {%0, %1}, [%2 + %4]; }"
      : "+l"(pack.low), "+l"(pack.high)
      : "l"(address), "r"(limit), "n"(SKIP));
}

template <int SKIP>
INLINE void store_below(int limit, u64 address, Pack pack) {
  asm volatile(
      "{ .reg .pred p; setp.gt.s32 p, %3, %4; @p st.global.v2.u64 [%2 + %4], {%0, %1}; }" ::"l"(
          pack.low),
      "l"(pack.high), "l"(address), "r"(limit), "n"(SKIP));
}

// `PACKS` of those, `STRIDE` apart.
template <u32 PACKS, int STRIDE>
INLINE void load_run(int limit, u64 address, Pack* packs) {
  if constexpr (PACKS > 1) load_run<PACKS - 1, STRIDE>(limit, address, packs);
  load_below<(PACKS - 1) * STRIDE>(limit, address, packs[PACKS - 1]);
}

template <u32 PACKS, int STRIDE>
INLINE void store_run(int limit, u64 address, const Pack* packs) {
  if constexpr (PACKS > 1) store_run<PACKS - 1, STRIDE>(limit, address, packs);
  store_below<(PACKS - 1) * STRIDE>(limit, address, packs[PACKS - 1]);
}

// A plain cast: NVRTC 12.2 never finishes compiling this with `__cvta_global_to_generic`.
template <class T>
INLINE T& global(u64 address) {
  return *reinterpret_cast<T*>(address);
}

// The first `bytes` of a pack, at any alignment; the rest reads as zero.
INLINE Pack load_part(u64 address, u32 bytes) {
  if (bytes == PACK && address % PACK == 0) return load(address);
  if (bytes == PACK && address % 4 == 0) {
    const u32* word = &global<u32>(address);
    return {word[0] | u64(word[1]) << 32, word[2] | u64(word[3]) << 32};
  }
  Pack pack = {0, 0};
#pragma unroll 1
  while (bytes--)
    pack = {pack.low << 8 | global<u8>(address + bytes), pack.high << 8 | pack.low >> 56};
  return pack;
}

INLINE void store_part(u64 address, u32 bytes, Pack pack) {
  if (bytes == PACK && address % PACK == 0) return store(address, pack);
  if (bytes == PACK && address % 4 == 0) {
    u32* word = &global<u32>(address);
    word[0] = pack.low, word[1] = pack.low >> 32, word[2] = pack.high, word[3] = pack.high >> 32;
    return;
  }
#pragma unroll 1
  for (u32 byte = 0; byte < bytes; byte++) {
    global<u8>(address + byte) = pack.low;
    pack = {pack.low >> 8 | pack.high << 56, pack.high >> 8};
  }
}

// Accesses that race with a peer's. Each 8 bytes are atomic; a pack as a whole is not.

INLINE Pack peek_pack(u64 address) {
  Pack pack;
  asm volatile("ld.volatile.global.v2.u64 {%0, %1}, [%2];"
               : "=l"(pack.low), "=l"(pack.high)
               : "l"(address)
               : "memory");
  return pack;
}

INLINE void peek_pack_if(bool wanted, u64 address, Pack& pack) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p ld.volatile.global.v2.u64 {%0, %1}, [%2]; }"
      : "+l"(pack.low), "+l"(pack.high)
      : "l"(address), "r"(u32(wanted))
      : "memory");
}

INLINE void post_pack(u64 address, Pack pack) {
  asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};" ::"l"(address), "l"(pack.low),
               "l"(pack.high)
               : "memory");
}

INLINE void post_pack_if(bool wanted, u64 address, Pack pack) {
  asm volatile(
      "{ .reg .pred p; setp.ne.u32 p, %3, 0; @p st.volatile.global.v2.u64 [%0], {%1, %2}; }" ::"l"(
          address),
      "l"(pack.low), "l"(pack.high), "r"(u32(wanted))
      : "memory");
}

INLINE u64 peek(u64 address) {
  u64 word;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
}

INLINE void post(u64 address, u64 word) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(address), "l"(word) : "memory");
}

// Pairs with a peer's `release` and `post`.
INLINE u64 acquire(u64 address) {
  u64 word;
  asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(address) : "memory");
  return word;
}

// Orders all that the block did before its last barrier ahead of this thread's next `post`.
INLINE void release() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// A word that the host wrote before the launch. Racing accesses to one line of host memory are
// served one at a time, at microseconds each, so what all blocks read must be read plainly.
INLINE u64 load_word(u64 address) {
  u64 word;
  asm volatile("ld.global.u64 %0, [%1];" : "=l"(word) : "l"(address));
  return word;
}
