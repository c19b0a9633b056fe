// Products with a small matrix for each head, as absorbed MLA has. The weights are expanded to f16 first.

// Of each head's `stride` values, `len` from `start` on.
struct HeadPart {
  u32 stride, start, len;
};

struct HeadProduct {
  const float* x;
  const u16* weights;
  float* out;
  HeadPart from, weight_rows, to;
  u32 tokens, x_cols, weight_cols, out_cols;
  // Which rows of the whole matrix `weights` holds.
  u32 first_row, end_row;
  // Whether `x`, or for a transposed product `out`, allows accesses of 16 bytes; see each kernel.
  u32 is_aligned;
};

// Where a block's head begins in the whole matrix, and its rows that `weights` holds. The grid's z is the head.
struct HeadRows {
  u32 head, start, first, end;
};

DEVICE HeadRows own_head_rows(const HeadProduct& p) {
  u32 head = p.first_row / p.weight_rows.stride + blockIdx.z, start = head * p.weight_rows.stride + p.weight_rows.start;
  return {head, start, max(start, p.first_row), min(start + p.weight_rows.len, p.end_row)};
}

// A warp takes DOT_ROWS rows of one head by 16 tokens, and a block's warps have the same rows. Beyond the last row or
// token, it is computed again and not stored. `is_aligned` is as `add_dots` needs it.
KERNEL __launch_bounds__(128) head_product(HeadProduct p) {
  HeadRows rows = own_head_rows(p);
  u32 lane = threadIdx.x % 32, first_row = rows.first + blockIdx.x * DOT_ROWS, first_token = own_column() / 32 * 16;
  if (first_row >= rows.end || first_token >= p.tokens) return;
  const float* x[2];
  const u16* weights[8];
#pragma unroll
  for (u32 i = 0; i < 8; i++) {
    u32 index = 8 * i + lane / 4, token = min(first_token + index, p.tokens - 1);
    if (i < 2) x[i] = p.x + (u64)token * p.x_cols + rows.head * p.from.stride + p.from.start;
    weights[i] = p.weights + (u64)(min(first_row + index, rows.end - 1) - p.first_row) * p.weight_cols;
  }
  float sums[8][4] = {};
  p.is_aligned ? add_dots<true>(sums, x, weights, p.from.len) : add_dots<false>(sums, x, weights, p.from.len);
#pragma unroll
  for (u32 h = 0; h < 2; h++) {
    u32 token = first_token + 8 * h + lane / 4, row = first_row + lane % 4 * 2;
    if (token >= p.tokens) continue;
    float* out = p.out + (u64)token * p.out_cols + rows.head * p.to.stride + p.to.start + (row - rows.start);
#pragma unroll
    for (u32 i = 0; i < 16; i++) {
      if (row + i / 2 * 8 + i % 2 < rows.end) out[i / 2 * 8 + i % 2] = sums[i / 2][2 * h + i % 2];
    }
  }
}

// A band may end at any row of a head, and the next goes on from `out`. So this sum takes one row at a time, which
// tensor cores cannot. A warp takes 128 columns by TOKENS tokens, so that each weight that a thread loads serves
// them all, and each value of `x` four weights. If `is_aligned`, so are all fours of columns in `out`.
KERNEL __launch_bounds__(128) head_product_transposed(HeadProduct p) {
  constexpr u32 TOKENS = 8, STEP = 16;
  HeadRows rows = own_head_rows(p);
  u32 lane = threadIdx.x % 32, col = 4 * (32 * blockIdx.x + lane), first_token = own_column() / 32 * TOKENS;
  if (rows.first >= rows.end || first_token >= p.tokens) return;
  u32 tokens = min(TOKENS, p.tokens - first_token);
  const float* x = p.x + (u64)first_token * p.x_cols + rows.head * p.from.stride + p.from.start;
  float* out = p.out + (u64)first_token * p.out_cols + rows.head * p.to.stride + p.to.start;
  float* staged = (float*)shared_memory() + threadIdx.x / 32 * TOKENS * STEP;
  float4 sums[TOKENS] = {};
#pragma unroll
  for (u32 i = 0; i < TOKENS; i++) {
    if (rows.first > rows.start && i < tokens) sums[i] = load_four<false>(out + (u64)i * p.out_cols, col, p.to.len);
  }
#pragma unroll 1
  for (u32 first = rows.first; first < rows.end; first += STEP) {
    const u16* weights = p.weights + (u64)(first - p.first_row) * p.weight_cols + col;
    u32 left = col < p.to.len ? rows.end - first : 0;
    uint2 pairs[STEP];
#pragma unroll
    for (u32 i = 0; i < STEP; i++, weights += p.weight_cols) {
      pairs[i] = i < left ? __ldg((const uint2*)weights) : make_uint2(0, 0);
    }
    // Beyond the last row the product is -0, which changes no sum.
    float values[TOKENS * STEP / 32];
#pragma unroll
    for (u32 i = 0; i < TOKENS * STEP / 32; i++) {
      u32 token = (32 * i + lane) / STEP, row = first + lane % STEP;
      values[i] = token < tokens && row < rows.end ? x[(u64)token * p.x_cols + (row - rows.start)] : -0.0f;
    }
    __syncwarp();
#pragma unroll
    for (u32 i = 0; i < TOKENS * STEP / 32; i++) staged[32 * i + lane] = values[i];
    __syncwarp();
#pragma unroll
    for (u32 row = 0; row < STEP; row += 4) {
      float2 w[4][2];
#pragma unroll
      for (u32 i = 0; i < 4; i++) w[i][0] = from_pair(pairs[row + i].x), w[i][1] = from_pair(pairs[row + i].y);
#pragma unroll
      for (u32 token = 0; token < TOKENS; token++) {
        float4 four = *(const float4*)(staged + token * STEP + row), &sum = sums[token];
        const float value[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
          sum = make_float4(fmaf(value[i], w[i][0].x, sum.x), fmaf(value[i], w[i][0].y, sum.y),
                            fmaf(value[i], w[i][1].x, sum.z), fmaf(value[i], w[i][1].y, sum.w));
        }
      }
    }
  }
#pragma unroll
  for (u32 i = 0; i < TOKENS; i++) {
    float* to = out + (u64)i * p.out_cols + col;
    if (i >= tokens || col >= p.to.len) break;
    if (p.is_aligned) {
      *(float4*)to = sums[i];
      continue;
    }
    to[0] = sums[i].x;
    if (col + 1 < p.to.len) to[1] = sums[i].y;
    if (col + 2 < p.to.len) to[2] = sums[i].z;
    if (col + 3 < p.to.len) to[3] = sums[i].w;
  }
}
