// Arithmetic on each type, bit for bit as the host does it (docs/algorithms.md). A format widens a
// pack into `COUNT` values, in which a whole step is reduced, and narrows those once.
#pragma once
#include "memory.cuh"

INLINE u32 word_of(Pack pack, u32 index) {
  return (index < 2 ? pack.low : pack.high) >> index % 2 * 32;
}

INLINE Pack pack_of(const u32* word) {
  return {word[0] | u64(word[1]) << 32, word[2] | u64(word[3]) << 32};
}

INLINE float half_to_float(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// The `_rn` forms are never fused into a multiply-add. NaN comes out with all bits but the sign.
struct FloatMath {
  using Value = float;
  INLINE static float from_bits(u64 bits) { return __uint_as_float(bits); }
  INLINE static float add(float a, float b) { return __fadd_rn(a, b); }
  INLINE static float multiply(float a, float b) { return __fmul_rn(a, b); }
  INLINE static float greater(float a, float b) { return fmaxf(a, b); }
  INLINE static float lesser(float a, float b) { return fminf(a, b); }
  INLINE static float divide(float a, u32 ranks) { return __fdiv_rn(a, float(ranks)); }
};

struct Float32 : FloatMath {
  static constexpr u32 COUNT = 4;
  INLINE void widen(Pack pack, float* values) const {
    for (u32 i = 0; i < 4; i++) values[i] = __uint_as_float(word_of(pack, i));
  }
  INLINE Pack narrow(const float* values) const {
    u32 words[4];
    for (u32 i = 0; i < 4; i++) words[i] = __float_as_uint(values[i]);
    return pack_of(words);
  }
};

template <bool BRAIN>
struct Float16 : FloatMath {
  static constexpr u32 COUNT = 8;
  INLINE void widen(Pack pack, float* values) const {
    for (u32 i = 0; i < 4; i++) {
      u32 word = word_of(pack, i);
      values[2 * i] = BRAIN ? __uint_as_float(word << 16) : half_to_float(word);
      values[2 * i + 1] = BRAIN ? __uint_as_float(word & 0xffff0000) : half_to_float(word >> 16);
    }
  }
  INLINE Pack narrow(const float* values) const {
    u32 words[4];
    for (u32 i = 0; i < 4; i++) words[i] = narrow_pair(values[2 * i], values[2 * i + 1]);
    return pack_of(words);
  }
#if __CUDA_ARCH__ >= 800
  INLINE static u32 narrow_pair(float low, float high) {
    u32 pair;
    if (BRAIN) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
#else
  INLINE static u32 narrow_pair(float low, float high) {
    return narrow_one(low) | narrow_one(high) << 16;
  }
  INLINE static u32 narrow_one(float value) {
    u32 bits = __float_as_uint(value);
    if (BRAIN) return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    u16 half;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(half) : "f"(value));
    return half;
  }
#endif
};

// Two values to a register. One sum or product of two such values rounds just as it does by way of
// float32, which has over twice their digits, and a maximum or minimum does not round at all.
template <bool BRAIN>
struct Packed16 {
  using Value = u32;
  static constexpr u32 COUNT = 4;

  INLINE void widen(Pack pack, u32* pairs) const {
    for (u32 i = 0; i < 4; i++) pairs[i] = word_of(pack, i);
  }
  INLINE Pack narrow(const u32* pairs) const { return pack_of(pairs); }

#define PACKED(name, instruction)                               \
  INLINE static u32 name(u32 a, u32 b) {                        \
    asm(instruction " %0, %1, %2;" : "=r"(a) : "r"(a), "r"(b)); \
    return a;                                                   \
  }
  PACKED(add_halves, "add.rn.f16x2")
  PACKED(multiply_halves, "mul.rn.f16x2")
#if __CUDA_ARCH__ >= 800
  INLINE static bool suits(Operator op, u32 sources) { return sources == 2 || op >= MAX; }
  // Before sm_90, bfloat16 has only the fused form.
  INLINE static u32 fuse(u32 a, u32 b, u32 c) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(a) : "r"(a), "r"(b), "r"(c));
    return a;
  }
  static constexpr u32 ONES = 0x3f803f80, NEGATIVE_ZEROS = 0x80008000;
  INLINE static u32 add(u32 a, u32 b) { return BRAIN ? fuse(a, ONES, b) : add_halves(a, b); }
  INLINE static u32 multiply(u32 a, u32 b) {
    return BRAIN ? fuse(a, b, NEGATIVE_ZEROS) : multiply_halves(a, b);
  }
  PACKED(max_halves, "max.f16x2")
  PACKED(min_halves, "min.f16x2")
  PACKED(max_brains, "max.bf16x2")
  PACKED(min_brains, "min.bf16x2")
  INLINE static u32 greater(u32 a, u32 b) { return BRAIN ? max_brains(a, b) : max_halves(a, b); }
  INLINE static u32 lesser(u32 a, u32 b) { return BRAIN ? min_brains(a, b) : min_halves(a, b); }
#else
  // Volta has only the sum and the product, and only of float16.
  INLINE static bool suits(Operator op, u32 sources) { return !BRAIN && sources == 2 && op < MAX; }
  INLINE static u32 add(u32 a, u32 b) { return add_halves(a, b); }
  INLINE static u32 multiply(u32 a, u32 b) { return multiply_halves(a, b); }
  INLINE static u32 greater(u32, u32) { __builtin_unreachable(); }
  INLINE static u32 lesser(u32, u32) { __builtin_unreachable(); }
#endif
#undef PACKED
};

// Whether a format can apply an operator's pre- and post-step.
template <class Format>
constexpr bool SCALES = true;
template <bool BRAIN>
constexpr bool SCALES<Packed16<BRAIN>> = false;

// Both float8 formats, in software: the hardware's conversions need sm_89.
struct Float8 : FloatMath {
  static constexpr u32 COUNT = 16;
  bool e4m3;

  // E5M2 is the top of a float16. E4M3 is one too once shifted, but 2^8 too small.
  INLINE float widen_one(u32 bits) const {
    u32 magnitude = bits & 0x7f;
    u32 half = magnitude == 0x7f ? 0x7fff : (bits & 0x80) << 8 | magnitude << (e4m3 ? 7 : 8);
    return __fmul_rn(half_to_float(half), e4m3 ? 256.0f : 1.0f);
  }
  INLINE u32 narrow_one(float value) const {
    u32 dropped = e4m3 ? 20 : 21, rebias = (e4m3 ? 120 : 112) << 23, largest = e4m3 ? 0x7e : 0x7b;
    // The last place of `pivot` is worth the least subnormal, so adding it rounds to those.
    u32 least_normal = rebias + (1 << 23), pivot = least_normal + (dropped << 23);
    u32 bits = __float_as_uint(value), magnitude = bits & 0x7fffffff, moved = magnitude - rebias;
    u32 subnormal = __float_as_uint(__fadd_rn(fabsf(value), __uint_as_float(pivot))) - pivot;
    u32 normal = (moved + (1 << (dropped - 1)) - 1 + (moved >> dropped & 1)) >> dropped;
    u32 narrow = magnitude < least_normal ? subnormal : min(normal, largest);
    return value != value ? 0x7f : narrow | (bits >> 24 & 0x80);
  }
  INLINE void widen(Pack pack, float* values) const {
    for (u32 i = 0; i < 16; i++) values[i] = widen_one(word_of(pack, i / 4) >> i % 4 * 8);
  }
  INLINE Pack narrow(const float* values) const {
    u32 words[4] = {};
    for (u32 i = 0; i < 16; i++) words[i / 4] |= narrow_one(values[i]) << i % 4 * 8;
    return pack_of(words);
  }
};

struct Float64 {
  using Value = double;
  static constexpr u32 COUNT = 2;
  INLINE static double from_bits(u64 bits) { return __longlong_as_double(bits); }
  INLINE static double add(double a, double b) { return __dadd_rn(a, b); }
  INLINE static double multiply(double a, double b) { return __dmul_rn(a, b); }
  INLINE static double greater(double a, double b) { return fmax(a, b); }
  INLINE static double lesser(double a, double b) { return fmin(a, b); }
  INLINE static double divide(double a, u32 ranks) { return __ddiv_rn(a, double(ranks)); }
  // Unlike float32 arithmetic, float64 arithmetic keeps a NaN's payload.
  INLINE static u64 to_bits(double value) {
    return value != value ? ~0ull >> 1 : __double_as_longlong(value);
  }
  INLINE void widen(Pack pack, double* values) const {
    values[0] = from_bits(pack.low), values[1] = from_bits(pack.high);
  }
  INLINE Pack narrow(const double* values) const {
    return {to_bits(values[0]), to_bits(values[1])};
  }
};

// Integers of `BITS` bits, in the low end of a `V`. Sums and products may spill above them.
template <class V, u32 BITS>
struct Integer {
  using Value = V;
  static constexpr u32 COUNT = 128 / BITS;
  static constexpr V MASK = V(~0ull >> (64 - BITS));
  // The sign bit, or 0 for an unsigned type.
  V sign;

  INLINE explicit Integer(bool is_signed) : sign(V(is_signed) << (BITS - 1)) {}
  INLINE static V from_bits(u64 bits) { return bits; }
  INLINE static V add(V a, V b) { return a + b; }
  INLINE static V multiply(V a, V b) { return a * b; }
  INLINE V greater(V a, V b) const { return max(a ^ sign, b ^ sign) ^ sign; }
  INLINE V lesser(V a, V b) const { return min(a ^ sign, b ^ sign) ^ sign; }
  INLINE V divide(V a, u32 ranks) const {
    V quotient = ((a & sign ? -a : a) & MASK) / ranks;
    return a & sign ? -quotient : quotient;
  }
  INLINE void widen(Pack pack, V* values) const {
    for (u32 i = 0; i < COUNT; i++)
      values[i] = V((i < COUNT / 2 ? pack.low : pack.high) >> i * BITS % 64) & MASK;
  }
  INLINE Pack narrow(const V* values) const {
    Pack pack = {0, 0};
    for (u32 i = 0; i < COUNT; i++)
      (i < COUNT / 2 ? pack.low : pack.high) |= u64(values[i] & MASK) << i * BITS % 64;
    return pack;
  }
};

// A PreMulSum scalar in device memory, as the factor that the host would have made of it.
INLINE u64 load_factor(u64 address, Type type) {
  bool narrow = type <= U8 || type >= E4M3, half = type == F16 || type == BF16;
  u64 bits = load_part(address, narrow ? 1 : half ? 2 : type <= U32 || type == F32 ? 4 : 8).low;
  if (type == F16) return __float_as_uint(half_to_float(bits));
  if (type == BF16) return bits << 16;
  if (type >= E4M3) return __float_as_uint(Float8{{}, type == E4M3}.widen_one(bits));
  return bits;
}
