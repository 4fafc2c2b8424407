// What the host hands to the kernels. src/cuda/layout.rs is the twin of this file and documents
// every field; a test compares the two through the offsets that `describe_layout` leaves in the
// PTX.
#pragma once

#define INLINE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

// With more, each would have too few registers for a sweep.
constexpr u32 MAX_THREADS = 384;
constexpr u32 MAX_OPERANDS = 128;
constexpr u32 MAX_QUEUES = 128;
constexpr u32 MAX_BLOCKS = 80;
constexpr u32 EXPRESS_RANKS = 8;
constexpr u32 INLINE_WORDS = 503;
constexpr u32 HEADER_AREA = 256;
constexpr u32 SEQUENCE_SHIFT = 36;
constexpr u32 NO_PRE = 255;
constexpr u32 REACH_CONTEXT = 255;
constexpr u32 REACH_NIC = 254;
constexpr u32 LEAST_DIRECT = 8192;
constexpr u64 RECEIVES = ~0ull;

enum Place : u8 { INPUT, OUTPUT, SCRATCH, PEER };
enum Protocol : u8 { LL, LL128, SIMPLE };
enum Operator : u8 { SUM, PROD, MAX, MIN };
enum Scaling : u8 { UNSCALED, PRE, PRE_INDIRECT, POST };
enum Mark : u8 { SINK = 1, LENDS = 2, SCALED = 4, COPIES_INPUT = 8 };
enum Type : u8 { I8, U8, I32, U32, I64, U64, F16, F32, F64, BF16, E4M3, E5M2 };

struct Geometry {
  u64 block, total, input_stride, output_stride, start, end, chunk, rounds;
};

struct Task {
  Geometry geometry;
  u64 input, output;
  u64 bytes, call;
  u64 scalar;
  u64 original, cache;
  u64 loans[2];
  u32 program_words, next;
  Type type;
  Operator op;
  Scaling scaling;
  Protocol protocol;
  bool lends;
  u8 channels, later_channels, express;
};

struct alignas(16) Link {
  u64 fifo, credit;
  u64 position, credited;
  u64 counter;
  u32 peer;
  u8 slots, protocols, drains, reach;
  u64 shift[2];
  u64 lent, place;
};

struct alignas(16) Lane {
  u64 offset;
  u32 step, number;
  u32 first_step, end_step, piece, padding;
};

struct alignas(16) Step {
  u32 operands, blocks, numbers, span;
  u32 inverse;
  u8 count, sources, width, fan;
  u8 pre, post, padding[6];
};

struct alignas(8) Operand {
  u32 index;
  Place place, buffer;
  u8 copy, marks;
};

struct alignas(16) Program {
  u64 status, calls, scratch, salt;
  u32 slot_bytes, ll_slot_bytes;
  u32 links, lanes;

  template <class T>
  INLINE T& at(u32 offset) {
    return *reinterpret_cast<T*>(reinterpret_cast<u8*>(this) + offset);
  }
  INLINE Lane& lane(u32 index) { return at<Lane>(sizeof(Program) + index * sizeof(Lane)); }
  INLINE Link& link(u32 index) { return reinterpret_cast<Link*>(&lane(lanes))[index]; }
};

constexpr u32 WAIT_SLOTS = 13;

struct Report {
  u64 mismatch, ours[2], theirs[2];
  u64 waits[WAIT_SLOTS][3];
};

struct Status {
  u64 abort, padding[7];
  Report reports[MAX_BLOCKS];
};

struct Launch {
  u64 spilled;
  u64 words[INLINE_WORDS];
};

struct Proof {
  u64 address, token;
};

#define OFFSET(Struct, field) ((u32)(u64) & ((Struct*)0)->field)
#define NOTE(name, value) asm volatile("// layout " name " %0" ::"n"((u32)(value)));
#define SIZE(Struct) NOTE(#Struct, sizeof(Struct))
#define AT(Struct, field) NOTE(#Struct "." #field, OFFSET(Struct, field))
#define IS(constant) NOTE(#constant, constant)

// Leaves comments in the PTX, and no instruction.
// clang-format off
INLINE void describe_layout() {
  IS(MAX_THREADS) IS(MAX_OPERANDS) IS(MAX_QUEUES) IS(MAX_BLOCKS) IS(HEADER_AREA) IS(NO_PRE)
  IS(SEQUENCE_SHIFT) IS(PEER) IS(LL) IS(SIMPLE) IS(MAX) IS(POST) IS(F16) IS(BF16) IS(E5M2)
  IS(REACH_CONTEXT) IS(REACH_NIC) IS(LEAST_DIRECT) IS(SINK) IS(LENDS) IS(SCALED) IS(COPIES_INPUT)
  SIZE(Geometry) AT(Geometry, block) AT(Geometry, total) AT(Geometry, input_stride)
  AT(Geometry, output_stride) AT(Geometry, start) AT(Geometry, end) AT(Geometry, chunk)
  AT(Geometry, rounds)
  SIZE(Task) AT(Task, geometry) AT(Task, input) AT(Task, output) AT(Task, bytes) AT(Task, call)
  AT(Task, scalar) AT(Task, original) AT(Task, cache) AT(Task, program_words) AT(Task, next)
  AT(Task, type) AT(Task, op) AT(Task, scaling) AT(Task, protocol) AT(Task, loans)
  AT(Task, lends) AT(Task, channels) AT(Task, later_channels)
  AT(Task, express) IS(EXPRESS_RANKS)
  SIZE(Link) AT(Link, fifo) AT(Link, credit) AT(Link, counter) AT(Link, position) AT(Link, lent)
  AT(Link, peer) AT(Link, slots) AT(Link, protocols) AT(Link, drains) AT(Link, reach)
  AT(Link, shift) AT(Link, credited) AT(Link, place)
  SIZE(Lane) AT(Lane, offset) AT(Lane, step) AT(Lane, number) AT(Lane, first_step)
  AT(Lane, end_step) AT(Lane, piece)
  SIZE(Step) AT(Step, operands) AT(Step, blocks) AT(Step, numbers) AT(Step, span) AT(Step, inverse)
  AT(Step, count) AT(Step, sources) AT(Step, width) AT(Step, fan) AT(Step, pre) AT(Step, post)
  SIZE(Operand) AT(Operand, index) AT(Operand, place) AT(Operand, buffer) AT(Operand, copy)
  AT(Operand, marks)
  SIZE(Program) AT(Program, status) AT(Program, calls) AT(Program, scratch) AT(Program, salt)
  AT(Program, slot_bytes) AT(Program, ll_slot_bytes) AT(Program, links) AT(Program, lanes)
  SIZE(Report) AT(Report, mismatch) AT(Report, ours) AT(Report, theirs) AT(Report, waits)
  SIZE(Status) AT(Status, abort) AT(Status, reports)
  SIZE(Launch) AT(Launch, spilled) AT(Launch, words)
  SIZE(Proof) AT(Proof, address) AT(Proof, token)
}
// clang-format on
