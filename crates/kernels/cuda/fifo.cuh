// One end of a connection, as the one thread that looks after it during a step sees it.
//
// A FIFO holds the slots' headers, then the slots of Simple and LL128, then those of LL. Every
// slice has a header whatever its protocol, so ranks that disagree about a call still find each
// other's fingerprints. Simple posts it after the data, with a release. LL and LL128 post it first,
// with none: it only says that the sender has begun, and so that waiting for the data's flags will
// end.
#pragma once
#include "sweep.cuh"

// Four words, each tagged in its low byte with the slice's number, since only 8 bytes are atomic.
struct Header {
  u64 bytes, call;
  // Where the receiver finds the data instead of in the slot, or 0: in a buffer that the sender
  // lends, or on a network connection, in device memory that a NIC reaches.
  u64 lent;
  u32 wire, length;
};

// LL's flags have 31 bits. They start just short of wrapping, so that every run tests the wrap.
constexpr u64 LL_FIRST = (1ull << 31) - 64;
constexpr u64 LL_WIPE_PERIOD = 1ull << 30;

INLINE u32 slot_of(const Link& link) { return u32(link.position) & (link.slots - 1); }
INLINE u64 header_of(const Link& link) { return link.fifo + slot_of(link) * 4 * sizeof(u64); }

INLINE End slot_end(const Program& program, const Link& link, u32 wire) {
  u64 slots = link.fifo + HEADER_AREA;
  if (wire == LL) {
    u64 address =
        slots + u64(link.slots) * program.slot_bytes + slot_of(link) * program.ll_slot_bytes;
    return {address, u32(link.position + LL_FIRST) | 1u << 31, LL};
  }
  // LL128 shares Simple's slots. The salt keeps data that was left there from passing for a flag.
  return {slots + u64(slot_of(link)) * program.slot_bytes, program.salt + link.position, wire};
}

// Pairs with `release` in `give_back`: the receiver is done with the slot.
INLINE bool has_room(const Link& link) { return link.position - acquire(link.credit) < link.slots; }

INLINE void post_header(const Link& link, const Header& header) {
  u64 tag = u8(link.position + 1), address = header_of(link);
  u64 last = u64(header.length) << 32 | header.wire << 16 | header.call >> 56 << 8;
  post_pack(address, {header.bytes << 8 | tag, header.call << 8 | tag});
  post_pack(address + PACK, {header.lent << 8 | tag, last | tag});
}

// Pairs with the `release` before a Simple sender's `post_header`.
INLINE bool poll_header(const Link& link, Header& header) {
  u64 tag = u8(link.position + 1), address = header_of(link);
  Pack print = peek_pack(address);
  u64 lent = peek(address + 16), last = acquire(address + 24);
  header = {print.low >> 8, print.high >> 8 | last >> 8 << 56, lent >> 8, u8(last >> 16),
            u32(last >> 32)};
  return u8((print.low ^ tag) | (print.high ^ tag) | (lent ^ tag) | (last ^ tag)) == 0;
}

// A sender that aborts takes back all that it has lent, by a word just before the FIFO. Its user
// may change the buffer as soon as the kernel ends, so the receiver looks again after reading.
INLINE void recall(const Link& link) { post(link.fifo - sizeof(u64), 1), release(); }

INLINE bool is_recalled(const Link& link, const Header& header) {
  return header.lent && !link.drains && peek(link.fifo - sizeof(u64));
}

// Where a large slice for the network goes instead of its slot, or 0. The proxy names those slots
// after the credit, once a NIC can read them.
INLINE u64 direct_slot(const Program& program, const Link& link) {
  u64 slots = peek(link.credit + sizeof(u64));
  return slots ? slots + u64(slot_of(link)) * program.slot_bytes : 0;
}

// Frees the slot, once the whole block has read it.
INLINE void give_back(const Program& program, const Link& link, u32 wire) {
  // A line that no slice has reached for a whole turn of the flags would look new.
  bool wipe =
      (link.protocols >> LL & 1) && (link.position + LL_FIRST) % LL_WIPE_PERIOD < link.slots;
  if (wipe) {
    u64 address = slot_end(program, link, LL).address;
#pragma unroll 1
    for (u32 offset = 0; offset < program.ll_slot_bytes; offset += PACK)
      post_pack(address + offset, {0, 0});
  }
  // Flagged loads need no release: each was looked at, and so had ended, before the barrier.
  if (wipe || wire == SIMPLE) release();
  post(link.credit, link.position + 1);
}
