// The everyday part of CUDA's own headers, for device code that the user supplies.
#pragma once

#include <assert.h>
#include <float.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>
#include <utility>

#include "kernel.h"

#undef __forceinline__
#define __forceinline__ inline
#define __constant__
#define __noinline__

typedef emu::TensorMap CUtensorMap;

// As on the device, where they agree with the elements of a kernel's arrays.
typedef long long emulated_int64;
typedef unsigned long long emulated_uint64;
namespace std {
using ::emulated_int64;
using ::emulated_uint64;
}  // namespace std
#define int64_t emulated_int64
#define uint64_t emulated_uint64

#define CUDART_INF_F INFINITY
#define CUDART_NAN_F NAN
#define CUDART_PI_F float(M_PI)

#define EMULATED_VECTORS(name, T)                            \
  struct name##2 { T x, y; };                                \
  struct name##4 { T x, y, z, w; };                          \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATED_VECTORS(float, float)
EMULATED_VECTORS(double, double)
EMULATED_VECTORS(char, signed char)
EMULATED_VECTORS(uchar, unsigned char)
EMULATED_VECTORS(short, short)
EMULATED_VECTORS(ushort, unsigned short)
EMULATED_VECTORS(int, int)
EMULATED_VECTORS(uint, unsigned)

template <class A, class B>
inline auto min(A a, B b) { return a < b || b != b ? a : b; }
template <class A, class B>
inline auto max(A a, B b) { return a > b || b != b ? a : b; }

// ---- Small floats

template <emu::Type kType, class Bits = unsigned short>
struct EmulatedFloat {
  Bits bits;
  EmulatedFloat() = default;
  EmulatedFloat(double value) : bits(emu::encode(kType, value)) {}
  operator float() const { return emu::decode(kType, bits); }
  EmulatedFloat& operator+=(EmulatedFloat other) { return *this = (float)*this + (float)other; }
  EmulatedFloat& operator-=(EmulatedFloat other) { return *this = (float)*this - (float)other; }
  EmulatedFloat& operator*=(EmulatedFloat other) { return *this = (float)*this * (float)other; }
  EmulatedFloat& operator/=(EmulatedFloat other) { return *this = (float)*this / (float)other; }

  // The neighbour of x that is further from zero, or the one that is nearer.
  static EmulatedFloat beside(float x, bool outward) {
    EmulatedFloat near = x;
    const float size = fabsf(near);
    near.bits += outward ? size < fabsf(x) : -(size > fabsf(x));
    return near;
  }
};
typedef EmulatedFloat<emu::kFloat16> __half, half;
typedef EmulatedFloat<emu::kBFloat16> __nv_bfloat16, nv_bfloat16;
typedef EmulatedFloat<emu::kFloat8E4M3, unsigned char> __nv_fp8_e4m3;
typedef EmulatedFloat<emu::kFloat8E5M2, unsigned char> __nv_fp8_e5m2;

#define EMULATED_OPERATION(name, T, Pair, result)  \
  inline T __h##name(T a, T b) { return result; }  \
  inline Pair __h##name##2(Pair a, Pair b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; }
#define EMULATED_16_BITS(name, T)                                                                     \
  struct T##2 { T x, y; };                                                                            \
  inline float __##name##2float(T x) { return x; }                                                    \
  inline T __float2##name(float x) { return x; }                                                      \
  inline T __float2##name##_rn(float x) { return x; }                                                 \
  inline T __float2##name##_rz(float x) { return T::beside(x, false); }                               \
  inline T __float2##name##_ru(float x) { return T::beside(x, x > 0); }                               \
  inline T __float2##name##_rd(float x) { return T::beside(x, x < 0); }                               \
  inline T __int2##name##_rn(int x) { return x; }                                                     \
  inline unsigned short __##name##_as_ushort(T x) { return x.bits; }                                  \
  inline T __ushort_as_##name(unsigned short x) { return __builtin_bit_cast(T, x); }                  \
  inline T##2 __halves2##name##2(T x, T y) { return {x, y}; }                                         \
  inline T##2 __floats2##name##2_rn(float x, float y) { return {x, y}; }                              \
  inline T##2 __float2##name##2_rn(float x) { return {x, x}; }                                        \
  inline T##2 __float22##name##2_rn(float2 pair) { return {pair.x, pair.y}; }                         \
  inline float2 __##name##22float2(T##2 pair) { return {pair.x, pair.y}; }                            \
  inline float __low2float(T##2 pair) { return pair.x; }                                              \
  inline float __high2float(T##2 pair) { return pair.y; }                                             \
  inline T __hfma(T a, T b, T c) { return (double)a * (double)b + (double)c; }                        \
  inline T##2 __hfma2(T##2 a, T##2 b, T##2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; } \
  EMULATED_OPERATION(add, T, T##2, (double)a + (double)b)                                             \
  EMULATED_OPERATION(sub, T, T##2, (double)a - (double)b)                                             \
  EMULATED_OPERATION(mul, T, T##2, (double)a * (double)b)                                             \
  EMULATED_OPERATION(max, T, T##2, fmaxf(a, b))                                                       \
  EMULATED_OPERATION(min, T, T##2, fminf(a, b))
EMULATED_16_BITS(half, __half)
EMULATED_16_BITS(bfloat16, __nv_bfloat16)
typedef __half2 half2;
typedef __nv_bfloat162 nv_bfloat162;

// ---- Other numbers

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __saturatef(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }
#define __expf expf
#define __logf logf
#define __log2f log2f

#define EMULATED_ROUNDING(mode, to_whole)                                                                   \
  inline float __fadd_##mode(float a, float b) { return emu::rounded("add", #mode, a, b, b); }              \
  inline float __fsub_##mode(float a, float b) { return emu::rounded("sub", #mode, a, b, b); }              \
  inline float __fmul_##mode(float a, float b) { return emu::rounded("mul", #mode, a, b, b); }              \
  inline float __fdiv_##mode(float a, float b) { return emu::rounded("div", #mode, a, b, b); }              \
  inline float __fmaf_##mode(float a, float b, float c) { return emu::rounded("fma", #mode, a, b, c); }     \
  inline float __frcp_##mode(float a) { return __fdiv_##mode(1, a); }                                       \
  inline float __fsqrt_##mode(float a) { return emu::rounded("sqrt", #mode, a, a, a); }                     \
  inline int __float2int_##mode(float a) { return a != a ? 0 : fmin(fmax(to_whole(a), INT_MIN), INT_MAX); }
EMULATED_ROUNDING(rn, rint)
EMULATED_ROUNDING(rz, trunc)
EMULATED_ROUNDING(ru, ceil)
EMULATED_ROUNDING(rd, floor)

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return (unsigned long long)a * b >> 32; }
inline unsigned __brev(unsigned x) {
  unsigned result = 0;
  for (int i = 0; i < 32; ++i) result |= (x >> i & 1) << (31 - i);
  return result;
}
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const unsigned long long bytes = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (selector >> 4 * i & 7) * 8 & 255) << 8 * i;
  return result;
}
template <class T>
inline T __ldg(const T* pointer) { return *pointer; }

// ---- Threads

constexpr int warpSize = 32;
inline void __syncthreads() { emu::barrier(0, 0, true); }
inline void __syncwarp(unsigned members = ~0u) { emu::sync_warp(members); }
inline unsigned __activemask() { return emu::active_lanes(); }
inline void __nanosleep(unsigned) { emu::yield(); }
// One thread runs at a time, so memory is always in order.
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}

template <class T>
inline emu::Bits emulated_bits(T value) {
  emu::Bits bits = 0;
  memcpy(&bits, &value, sizeof value);
  return bits;
}
template <class T>
inline unsigned __match_any_sync(unsigned members, T value) { return emu::match(members, emulated_bits(value)); }
inline unsigned __ballot_sync(unsigned members, int predicate) {
  const unsigned alike = emu::match(members, predicate != 0);
  return predicate ? alike : members & ~alike;
}
inline int __any_sync(unsigned members, int predicate) { return __ballot_sync(members, predicate) != 0; }
inline int __all_sync(unsigned members, int predicate) { return __ballot_sync(members, !predicate) == 0; }

// From that lane if it is to be had, and else from this one.
template <class T>
inline T emulated_shuffle(unsigned members, T value, int lane, bool is_valid) {
  const emu::Bits bits = emu::shuffle(members, emulated_bits(value), is_valid ? lane : emu::lane());
  return *(const T*)&bits;
}
template <class T>
inline T __shfl_sync(unsigned members, T value, int lane, int width = 32) {
  return emulated_shuffle(members, value, (emu::lane() & -width) | (lane & (width - 1)), true);
}
template <class T>
inline T __shfl_xor_sync(unsigned members, T value, int mask, int width = 32) {
  const int lane = emu::lane() ^ (mask & 31);
  return emulated_shuffle(members, value, lane, lane / width <= emu::lane() / width);
}
template <class T>
inline T __shfl_down_sync(unsigned members, T value, unsigned delta, int width = 32) {
  return emulated_shuffle(members, value, emu::lane() + delta % 32, emu::lane() % width + delta % 32 < width);
}
template <class T>
inline T __shfl_up_sync(unsigned members, T value, unsigned delta, int width = 32) {
  return emulated_shuffle(members, value, emu::lane() - delta % 32, emu::lane() % width >= delta % 32);
}
