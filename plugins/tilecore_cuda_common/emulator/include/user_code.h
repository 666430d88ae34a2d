// The everyday part of CUDA's own headers, for device code that the user supplies.
#pragma once

#include <assert.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>

#include "kernel.h"

#undef __forceinline__
#define __forceinline__ inline
#define __constant__
#define __noinline__

typedef emu::TensorMap CUtensorMap;

template <emu::Type kType>
struct EmulatedFloat {
  unsigned short bits;
  EmulatedFloat() = default;
  EmulatedFloat(double value) : bits(emu::encode(kType, value)) {}
  operator float() const { return emu::decode(kType, bits); }
  EmulatedFloat& operator+=(EmulatedFloat other) { return *this = (float)*this + (float)other; }
  EmulatedFloat& operator-=(EmulatedFloat other) { return *this = (float)*this - (float)other; }
  EmulatedFloat& operator*=(EmulatedFloat other) { return *this = (float)*this * (float)other; }
  EmulatedFloat& operator/=(EmulatedFloat other) { return *this = (float)*this / (float)other; }
};
typedef EmulatedFloat<emu::kFloat16> __half, half;
typedef EmulatedFloat<emu::kBFloat16> __nv_bfloat16, nv_bfloat16;
inline float __half2float(__half x) { return x; }
inline __half __float2half(float x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline float __bfloat162float(__nv_bfloat16 x) { return x; }
inline __nv_bfloat16 __float2bfloat16(float x) { return x; }
inline __nv_bfloat16 __float2bfloat16_rn(float x) { return x; }

#define EMULATED_VECTORS(name, T)                           \
  struct name##2 { T x, y; };                               \
  struct name##4 { T x, y, z, w; };                         \
  inline name##2 make_##name##2(T x, T y) { return {x, y}; } \
  inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMULATED_VECTORS(float, float)
EMULATED_VECTORS(int, int)
EMULATED_VECTORS(uint, unsigned)

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline void __syncthreads() { emu::barrier(0, 0, true); }
inline void __syncwarp(unsigned members = ~0u) { emu::sync_warp(members); }
#define __expf expf
#define __logf logf

template <class A, class B>
inline auto min(A a, B b) { return a < b || b != b ? a : b; }
template <class A, class B>
inline auto max(A a, B b) { return a > b || b != b ? a : b; }
