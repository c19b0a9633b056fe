// CUDA's built-ins and the kernels' instructions.cuh, from their descriptions in NVIDIA's PTX ISA.
#pragma once

#include <immintrin.h>
#include <math.h>

#include "threads.hpp"

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)

// The alignments are the device's, and the build traps on an access that breaks one.
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(8) float2 {
  float x, y;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
inline unsigned min(unsigned a, unsigned b) { return a < b ? a : b; }
inline unsigned max(unsigned a, unsigned b) { return a > b ? a : b; }
inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline void __syncthreads() { gpu::pause(gpu::State::AtBlockBarrier); }
// Blocks run one after another, so these have no race to show.
inline void __threadfence() {}
inline unsigned atomicInc(unsigned* at, unsigned most) {
  unsigned old = *at;
  return *at = old >= most ? 0 : old + 1, old;
}

inline void __syncwarp() {
  gpu::as_warp([](void* const*) {}, nullptr);
}

inline int __syncthreads_or(int vote) {
  gpu::votes |= vote != 0;
  __syncthreads();
  return gpu::last_votes;
}

inline int __any_sync(unsigned mask, int vote) {
  if (mask != ~0u) __builtin_trap();
  gpu::as_warp([](void* const* operands) {
    bool any = false;
    for (int lane = 0; lane < 32; lane++) any |= *(int*)operands[lane] != 0;
    for (int lane = 0; lane < 32; lane++) *(int*)operands[lane] = any;
  }, &vote);
  return vote;
}

template <class T>
T __ldg(const T* at) {
  return *at;
}

inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return ((uint64_t)high << 32 | low) >> (shift & 31);
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  auto pick = [=](int i) { return unsigned(((uint64_t)high << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i; };
  return pick(0) | pick(1) | pick(2) | pick(3);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  struct Operands {
    T own, received;
    int distance;
  } own = {value, value, distance};
  if (mask != ~0u) __builtin_trap();
  gpu::as_warp([](void* const* operands) {
    auto lanes = (Operands* const*)operands;
    for (int lane = 0; lane < 32; lane++) lanes[lane]->received = lanes[lane ^ lanes[lane]->distance]->own;
  }, &own);
  return own.received;
}

inline uint8_t* shared_memory() { return gpu::shared; }
inline unsigned anew(unsigned value) { return value; }
inline float from_half(uint16_t bits) { return _cvtsh_ss(bits); }
inline uint16_t to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
inline float2 from_pair(unsigned pair) { return {from_half(pair), from_half(pair >> 16)}; }
inline unsigned to_pair(float first, float second) { return to_half(first) | (unsigned)to_half(second) << 16; }

inline __m128 widen(unsigned pair) { return _mm_cvtph_ps(_mm_cvtsi32_si128(pair)); }
inline unsigned narrow(__m128 two) { return _mm_cvtsi128_si32(_mm_cvtps_ph(two, _MM_FROUND_TO_NEAREST_INT)); }
inline unsigned pair_sub(unsigned a, unsigned b) { return narrow(widen(a) - widen(b)); }
inline unsigned pair_fma(unsigned a, unsigned b, unsigned c) { return narrow(_mm_fmadd_ps(widen(a), widen(b), widen(c))); }

inline float power_of_two(float exponent) { return exponent < -126 ? 0 : exp2f(exponent); }

template <class Word>
void start_small_copy(Word* to, const Word* from) {
  gpu::Fiber& own = gpu::fibers[threadIdx.x];
  if (own.copy_count == gpu::MOST_COPIES || ((uintptr_t)to | (uintptr_t)from) % sizeof(Word)) __builtin_trap();
  own.copies[own.copy_count++] = {to, from, sizeof(Word)};
  // The copy may land at any time from now on.
  memset(to, 0xff, sizeof(Word));
}

inline void start_copy(void* to, const void* from) { start_small_copy((uint4*)to, (const uint4*)from); }

inline void finish_copies() {
  gpu::Fiber& own = gpu::fibers[threadIdx.x];
  for (unsigned i = 0; i < own.copy_count; i++) memcpy(own.copies[i].to, own.copies[i].from, own.copies[i].bytes);
  own.copy_count = 0;
}

// ldmatrix.m8n8.x4: lanes 8m to 8m + 7 give the rows of matrix m, and four lanes in turn receive a row.
inline void load_matrices(unsigned (&pairs)[4], const void* row) {
  struct Operands {
    unsigned* pairs;
    const void* row;
  } own = {pairs, row};
  gpu::as_warp([](void* const* operands) {
    auto lanes = (Operands* const*)operands;
    for (int giver = 0; giver < 32; giver++) {
      uint4 row = *(const uint4*)lanes[giver]->row;
      unsigned words[] = {row.x, row.y, row.z, row.w};
      for (int i = 0; i < 4; i++) lanes[giver % 8 * 4 + i]->pairs[giver / 8] = words[i];
    }
  }, &own);
}

// With .trans, each matrix is read by columns: four lanes in turn receive one.
inline void load_transposed(unsigned (&pairs)[4], const void* row) {
  struct Operands {
    unsigned* pairs;
    const void* row;
  } own = {pairs, row};
  gpu::as_warp([](void* const* operands) {
    auto lanes = (Operands* const*)operands;
    for (int giver = 0; giver < 32; giver++) {
      uint4 row = *(const uint4*)lanes[giver]->row;
      for (int column = 0; column < 8; column++) {
        auto halves = (uint16_t*)&lanes[column * 4 + giver % 8 / 2]->pairs[giver / 8];
        halves[giver % 2] = ((const uint16_t*)&row)[column];
      }
    }
  }, &own);
}

// mma.m16n8k16, with the rows and columns of "Matrix Fragments for mma.m16n8k16 with floating point type".
inline void multiply_matrices(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  struct Operands {
    float* c;
    unsigned a[4], b[2];
  } own = {sums, {a[0], a[1], a[2], a[3]}, {b0, b1}};
  gpu::as_warp([](void* const* operands) {
    auto lanes = (Operands* const*)operands;
    auto element = [](const unsigned* pairs, int i) { return from_half(pairs[i / 2] >> i % 2 * 16); };
    float a[16][16];
    __m256 b[16], d[16] = {};
    for (int lane = 0; lane < 32; lane++) {
      int group = lane >> 2, in_group = lane % 4;
#pragma GCC unroll 8
      for (int i = 0; i < 8; i++) {
        int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
        a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(lanes[lane]->a, i);
        if (i < 4) b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(lanes[lane]->b, i);
      }
    }
    for (int row = 0; row < 16; row++) {
      for (int k = 0; k < 16; k++) d[row] += a[row][k] * b[k];
    }
    for (int lane = 0; lane < 32; lane++) {
      for (int i = 0; i < 4; i++) lanes[lane]->c[i] += d[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
    }
  }, &own);
}
