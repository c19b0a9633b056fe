// Dot products of rows of f32 with rows of f16 on tensor cores, for operands that are too small or too scattered
// for a tiled product. A warp loads its fragments straight from global memory.

// The powers of two that bring a largest value just under 2^15, and back.
struct HalfRange {
  float into, back;
};

DEVICE HalfRange half_range(float largest) {
  u32 exponent = min(max(__float_as_uint(largest) >> 23, 15u), 254u);
  return {__uint_as_float((2 * 127 + 14 - exponent) << 23), __uint_as_float((exponent - 14) << 23)};
}

DEVICE float largest_of(float4 four) {
  return fmaxf(fmaxf(fabsf(four.x), fabsf(four.y)), fmaxf(fabsf(four.z), fabsf(four.w)));
}

// Four values of a row that is not empty, with zeros from `len` on. If ALIGNED, its start and `len` are multiples
// of four. It has no branch, which would keep the next load from starting.
template <bool ALIGNED>
DEVICE float4 load_four(const float* row, u32 col, u32 len) {
  auto value = [=](u32 i) { return col + i < len ? row[col + i] : 0; };
  if (!ALIGNED) return make_float4(value(0), value(1), value(2), value(3));
  float4 four = *(const float4*)(row + min(col, len - 4));
  return col < len ? four : make_float4(0, 0, 0, 0);
}

// A warp takes 16 rows of f32 by this many of f16, and so many columns at a time.
constexpr u32 DOT_ROWS = 64, DOT_STEP = 32;

// With g = lane / 4, a lane names rows g and g + 8 of `x`, and rows g, g + 8 and so on of `halves`. It gets the
// sums as `multiply_matrices` lays them out. If ALIGNED, rows begin at multiples of 16 bytes and have whole steps.
//
// Each step of a row of `x` is scaled into the range of f16 and cut into two f16 parts, which keep 22 of its bits.
template <bool ALIGNED>
DEVICE void add_dots(float (&sums)[8][4], const float* const (&x)[2], const u16* const (&halves)[8], u32 len) {
#pragma unroll 1
  for (u32 step = 0; step < len; step += DOT_STEP) {
    // The order of a step's columns is free if both sides agree, so a lane takes eight that lie together.
    u32 col = step + threadIdx.x % 4 * 8, high[2][4], low[2][4];
    uint4 b[8];
#pragma unroll
    for (u32 n = 0; n < 8; n++) {
      auto half = [&](u32 i) -> u32 { return col + i < len ? halves[n][col + i] : 0; };
      auto pair = [&](u32 i) { return half(i) | half(i + 1) << 16; };
      b[n] = ALIGNED ? __ldg((const uint4*)(halves[n] + col)) : make_uint4(pair(0), pair(2), pair(4), pair(6));
    }
    float4 fours[2][2];
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      u32 at = col + i % 2 * 4;
      fours[i / 2][i % 2] = ALIGNED ? __ldg((const float4*)(x[i / 2] + at)) : load_four<false>(x[i / 2], at, len);
    }
    HalfRange ranges[2];
#pragma unroll
    for (u32 h = 0; h < 2; h++) {
      ranges[h] = half_range(across_lanes<1, 2>(fmaxf(largest_of(fours[h][0]), largest_of(fours[h][1])), Greatest()));
#pragma unroll
      for (u32 i = 0; i < 4; i++) {
        float4 four = fours[h][i / 2];
        float first = (i % 2 ? four.z : four.x) * ranges[h].into, second = (i % 2 ? four.w : four.y) * ranges[h].into;
        float2 kept = from_pair(high[i / 2][i % 2 * 2 + h] = to_pair(first, second));
        low[i / 2][i % 2 * 2 + h] = to_pair(first - kept.x, second - kept.y);
      }
    }
#pragma unroll
    for (u32 n = 0; n < 8; n++) {
      float own[4] = {};
      multiply_matrices(own, low[0], b[n].x, b[n].y), multiply_matrices(own, low[1], b[n].z, b[n].w);
      multiply_matrices(own, high[0], b[n].x, b[n].y), multiply_matrices(own, high[1], b[n].z, b[n].w);
#pragma unroll
      for (u32 i = 0; i < 4; i++) sums[n][i] = fmaf(own[i], ranges[i / 2].back, sums[n][i]);
    }
  }
}
