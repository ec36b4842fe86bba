// Reductions of 16-byte packs, for every type and operation. Narrow types stay packed.
#pragma once
#include "ptx.cuh"

enum class Type { i8, u8, i32, u32, i64, u64, f16, f32, f64, bf16, f8e4m3, f8e5m2 };
enum class Op { sum, prod, min, max, avg, premulsum };

#define BINARY_PTX(instruction, a, b) \
  { u32 result; asm(instruction " %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b)); return result; }

template <Op OP> DEVICE u32 combine_f16x2(u32 a, u32 b) {
  if constexpr (OP == Op::sum) BINARY_PTX("add.rn.f16x2", a, b)
  else if constexpr (OP == Op::prod) BINARY_PTX("mul.rn.f16x2", a, b)
  else if constexpr (OP == Op::min) BINARY_PTX("min.f16x2", a, b)
  else BINARY_PTX("max.f16x2", a, b)
}

// Before Hopper, bf16 has only a fused multiply-add. Times 1, or plus -0, it rounds the same.
template <Op OP> DEVICE u32 combine_bf16x2(u32 a, u32 b) {
  if constexpr (OP == Op::min) BINARY_PTX("min.bf16x2", a, b)
  else if constexpr (OP == Op::max) BINARY_PTX("max.bf16x2", a, b)
  else {
    u32 result;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result)
        : "r"(a), "r"(OP == Op::sum ? 0x3f803f80u : b), "r"(OP == Op::sum ? b : 0x80008000u));
    return result;
  }
}

// fp8 is widened to f16, which is precise enough that rounding twice changes nothing.
template <Type TYPE, Op OP> DEVICE u32 combine_f8x2(u16 a, u16 b) {
  u32 wide_a, wide_b;
  u16 result;
  if constexpr (TYPE == Type::f8e4m3) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide_a) : "h"(a));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(wide_b) : "h"(b));
    asm("cvt.rn.satfinite.e4m3x2.f16x2 %0, %1;" : "=h"(result) : "r"(combine_f16x2<OP>(wide_a, wide_b)));
  } else {
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(wide_a) : "h"(a));
    asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(wide_b) : "h"(b));
    asm("cvt.rn.satfinite.e5m2x2.f16x2 %0, %1;" : "=h"(result) : "r"(combine_f16x2<OP>(wide_a, wide_b)));
  }
  return result;
}

template <bool SIGNED, Op OP> DEVICE u32 combine_bytes(u32 a, u32 b) {
  if constexpr (OP == Op::sum) return __vadd4(a, b);
  else if constexpr (OP == Op::min) return SIGNED ? __vmins4(a, b) : __vminu4(a, b);
  else if constexpr (OP == Op::max) return SIGNED ? __vmaxs4(a, b) : __vmaxu4(a, b);
  else {
    // The low byte of a product depends only on the low bytes of its factors.
    u32 low = __byte_perm(a * b, (a >> 8) * (b >> 8), 0x40);
    u32 high = __byte_perm((a >> 16) * (b >> 16), (a >> 24) * (b >> 24), 0x40);
    return __byte_perm(low, high, 0x5410);
  }
}

template <class Compared, Op OP, class Bits> DEVICE Bits combine_integers(Bits a, Bits b) {
  if constexpr (OP == Op::sum) return a + b;
  else if constexpr (OP == Op::prod) return a * b;
  else return ((Compared)a < (Compared)b) == (OP == Op::min) ? a : b;
}

template <Type TYPE, Op OP> DEVICE u32 combine_word(u32 a, u32 b) {
  if constexpr (TYPE == Type::i8 || TYPE == Type::u8) return combine_bytes<TYPE == Type::i8, OP>(a, b);
  else if constexpr (TYPE == Type::i32) return combine_integers<int, OP>(a, b);
  else if constexpr (TYPE == Type::u32) return combine_integers<u32, OP>(a, b);
  else if constexpr (TYPE == Type::f16) return combine_f16x2<OP>(a, b);
  else if constexpr (TYPE == Type::bf16) return combine_bf16x2<OP>(a, b);
  else if constexpr (TYPE == Type::f32) {
    // The intrinsics keep the compiler from fusing a scaling into the sum, which would round differently.
    float x = __uint_as_float(a), y = __uint_as_float(b);
    return __float_as_uint(OP == Op::sum ? __fadd_rn(x, y) : OP == Op::prod ? __fmul_rn(x, y)
                           : OP == Op::min ? fminf(x, y) : fmaxf(x, y));
  } else {
    return combine_f8x2<TYPE, OP>(a, b) | combine_f8x2<TYPE, OP>(a >> 16, b >> 16) << 16;
  }
}

template <Type TYPE, Op OP> DEVICE u64 combine_long(u64 a, u64 b) {
  if constexpr (TYPE == Type::i64) return combine_integers<i64, OP>(a, b);
  else if constexpr (TYPE == Type::u64) return combine_integers<u64, OP>(a, b);
  else {
    double x = __longlong_as_double(a), y = __longlong_as_double(b);
    return __double_as_longlong(OP == Op::sum ? __dadd_rn(x, y) : OP == Op::prod ? __dmul_rn(x, y)
                                : OP == Op::min ? fmin(x, y) : fmax(x, y));
  }
}

DEVICE u64 long_at(const Pack& pack, int i) { return pack.word[2 * i] | (u64)pack.word[2 * i + 1] << 32; }

DEVICE Pack pack_of(u64 low, u64 high) { return {{(u32)low, (u32)(low >> 32), (u32)high, (u32)(high >> 32)}}; }

template <Type TYPE, Op OP> DEVICE Pack combine_packs(const Pack& a, const Pack& b) {
  if constexpr (TYPE == Type::i64 || TYPE == Type::u64 || TYPE == Type::f64) {
    return pack_of(combine_long<TYPE, OP>(long_at(a, 0), long_at(b, 0)),
                   combine_long<TYPE, OP>(long_at(a, 1), long_at(b, 1)));
  } else {
    Pack result;
#pragma unroll
    for (int i = 0; i < 4; i++) result.word[i] = combine_word<TYPE, OP>(a.word[i], b.word[i]);
    return result;
  }
}

// Out of line: division is long, and happens once for each element of the result.
template <Type TYPE> __device__ __noinline__ Pack divide_pack(Pack pack, u32 divisor) {
  if constexpr (TYPE == Type::i64) {
    return pack_of((i64)long_at(pack, 0) / (i64)divisor, (i64)long_at(pack, 1) / (i64)divisor);
  } else if constexpr (TYPE == Type::u64) {
    return pack_of(long_at(pack, 0) / divisor, long_at(pack, 1) / divisor);
  } else {
#pragma unroll
    for (u32& word : pack.word) {
      if constexpr (TYPE == Type::i32) word = (int)word / (int)divisor;
      else if constexpr (TYPE == Type::u32) word /= divisor;
      else {
        u32 quotients = 0;
#pragma unroll
        for (int shift = 0; shift < 32; shift += 8) {
          int value = TYPE == Type::i8 ? (int)(signed char)(word >> shift) : (int)(u8)(word >> shift);
          quotients |= (u32)(u8)(value / (int)divisor) << shift;
        }
        word = quotients;
      }
    }
    return pack;
  }
}

template <Type TYPE, Op OP> struct Reduction {
  static constexpr bool DIVIDES = OP == Op::avg && TYPE <= Type::u64;
  static constexpr bool SCALES = OP >= Op::avg && !DIVIDES;

  static DEVICE Pack combine(const Pack& a, const Pack& b) {
    return combine_packs<TYPE, (OP >= Op::avg ? Op::sum : OP)>(a, b);
  }

  // `scalars` is the scalar, repeated to fill 8 bytes.
  static DEVICE Pack scale(const Pack& pack, u64 scalars) {
    return combine_packs<TYPE, Op::prod>(pack, pack_of(scalars, scalars));
  }

  static DEVICE Pack divide(const Pack& pack, u32 divisor) { return divide_pack<TYPE>(pack, divisor); }
};
