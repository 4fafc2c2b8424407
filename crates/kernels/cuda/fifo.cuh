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
// The first two hold the call's fingerprint, all but its top byte.
struct Header {
  Pack print, rest;

  INLINE static Pack print_of(u64 bytes, u64 call, u32 tag) {
    return {bytes << 8 | tag, call << 8 | tag};
  }
  INLINE static Pack rest_of(u64 call, u64 lent, u32 wire, u32 length, u32 tag) {
    return {lent << 8 | tag, u64(length) << 32 | (wire << 16 | u32(call >> 56) << 8 | tag)};
  }
  INLINE bool has(u32 tag) const {
    return u8((print.low ^ tag) | (print.high ^ tag) | (rest.low ^ tag) | (rest.high ^ tag)) == 0;
  }
  INLINE u64 bytes() const { return print.low >> 8; }
  INLINE u64 call() const { return print.high >> 8 | rest.high >> 8 << 56; }
  // Where the receiver finds the data instead of in the slot, or 0: in a buffer that the sender
  // lends, or on a network connection, in device memory that a NIC reaches.
  INLINE u64 lent() const { return rest.low >> 8; }
  INLINE u32 wire() const { return u8(rest.high >> 16); }

  // A slice of another call is reported and never taken, which holds the stream until the
  // application aborts.
  INLINE bool is_of(const Position& ours, const Link& link) const {
    if (bytes() == ours.bytes && call() == ours.call) return true;
    report_mismatch(link.peer, {ours.bytes, ours.call}, {bytes(), call()});
    return false;
  }
};

// LL's flags have 31 bits. They start just short of wrapping, so that every run tests the wrap.
constexpr u32 LL_FIRST = (1u << 31) - 64;
constexpr u32 LL_WIPE_PERIOD = 1u << 30;

INLINE u32 slot_of(const Link& link) { return u32(link.position) & (link.slots - 1); }
INLINE u32 tag_of(const Link& link) { return u8(link.position + 1); }
INLINE u64 header_of(const Link& link) { return link.fifo + slot_of(link) * u32(sizeof(Header)); }

INLINE u64 slot_address(const Program& program, const Link& link, u32 wire) {
  u32 wide = wire == LL ? link.slots : slot_of(link), narrow = wire == LL ? slot_of(link) : 0;
  return link.fifo + (HEADER_AREA + narrow * program.ll_slot_bytes) + u64(wide) * program.slot_bytes;
}

// LL128 shares Simple's slots. The salt keeps data that was left there from passing for a flag.
INLINE u64 flag_of(const Program& program, const Link& link, u32 wire) {
  return wire == LL ? (u32(link.position) + LL_FIRST) | 1u << 31 : program.salt + link.position;
}

// Whether the slot is free, as far as the sender has heard.
INLINE bool has_room(const Link& link) { return int(link.position - link.credited) < link.slots; }

// A sender that aborts takes back all that it has lent, by a word just before the FIFO. Its user
// may change the buffer as soon as the kernel ends, so the receiver looks again after reading.
INLINE u64 recall_word(const Link& link) { return link.fifo - sizeof(u64); }
INLINE void recall(const Link& link) { post(recall_word(link), 1), release(); }

INLINE void post_header(u64 address, const Header& header) {
  post_pack(address, header.print), post_pack(address + PACK, header.rest);
}

// Pairs with the `release` before a Simple sender's `post_header`. A recalled loan never comes.
INLINE bool poll_header(const Link& link, Header& header) {
  const u64 address = header_of(link);
  const u64 recalled = peek(link.drains ? address : recall_word(link));
  header.print = peek_pack(address);
  header.rest.low = peek(address + 16), header.rest.high = acquire(address + 24);
  return header.has(tag_of(link)) && !(header.lent() && !link.drains && recalled);
}

// Where a large slice for the network goes instead of its slot, or 0. The proxy names those slots
// after the credit, once a NIC can read them.
INLINE u64 direct_slot(const Program& program, const Link& link) {
  u64 slots = peek(link.credit + sizeof(u64));
  return slots ? slots + u64(slot_of(link)) * program.slot_bytes : 0;
}

// A line that no slice has reached for a whole turn of LL's flags would look new.
INLINE bool is_due_for_wipe(const Link& link) {
  return (link.protocols >> LL & 1) && (u32(link.position) + LL_FIRST) % LL_WIPE_PERIOD < link.slots;
}

INLINE void wipe(const Program& program, u64 slot) {
#pragma unroll 1
  for (u32 offset = 0; offset < program.ll_slot_bytes; offset += PACK)
    post_pack(slot + offset, {0, 0});
}
