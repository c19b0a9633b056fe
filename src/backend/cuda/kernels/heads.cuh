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
};

// Tokens that share each load of a weight. Beyond the last, it is computed again and not stored.
constexpr u32 HEAD_TOKENS = 8;

DEVICE u64 head_token(const HeadProduct& p, u32 i) { return min(blockIdx.y * HEAD_TOKENS + i, p.tokens - 1); }
DEVICE bool has_token(const HeadProduct& p, u32 i) { return blockIdx.y * HEAD_TOKENS + i < p.tokens; }

// A warp takes a row of weights.
KERNEL head_product(HeadProduct p) {
  u32 lane = threadIdx.x % 32, row = p.first_row + (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  u32 head = row / p.weight_rows.stride, index = row % p.weight_rows.stride - p.weight_rows.start;
  if (row >= p.end_row || index >= p.weight_rows.len) return;
  const u16* weights = p.weights + (u64)(row - p.first_row) * p.weight_cols;
  const float* x = p.x + head * p.from.stride + p.from.start;
  float sums[HEAD_TOKENS] = {};
#pragma unroll 2
  for (u32 col = lane; col < p.from.len; col += 32) {
    float weight = from_half(weights[col]);
#pragma unroll
    for (u32 i = 0; i < HEAD_TOKENS; i++) sums[i] = fmaf(x[head_token(p, i) * p.x_cols + col], weight, sums[i]);
  }
  float* out = p.out + head * p.to.stride + p.to.start + index;
#pragma unroll
  for (u32 i = 0; i < HEAD_TOKENS; i++) {
    if (!has_token(p, i)) break;
    float sum = across_warp(sums[i], Sum());
    if (lane == 0) out[head_token(p, i) * p.out_cols] = sum;
  }
}

// A thread takes a column of one head, and goes on from `out` if the head began in earlier rows.
KERNEL head_product_transposed(HeadProduct p) {
  u32 head = p.first_row / p.weight_rows.stride + blockIdx.x, col = blockIdx.z * blockDim.x + threadIdx.x;
  u32 head_row = head * p.weight_rows.stride + p.weight_rows.start;
  u32 first = max(head_row, p.first_row), end = min(head_row + p.weight_rows.len, p.end_row);
  if (col >= p.to.len || first >= end) return;
  const float* x = p.x + head * p.from.stride + p.from.start;
  float* out = p.out + head * p.to.stride + p.to.start + col;
  float sums[HEAD_TOKENS];
#pragma unroll
  for (u32 i = 0; i < HEAD_TOKENS; i++) sums[i] = first == head_row ? 0 : out[head_token(p, i) * p.out_cols];
#pragma unroll 4
  for (u32 row = first; row < end; row++) {
    float weight = from_half(p.weights[(u64)(row - p.first_row) * p.weight_cols + col]);
#pragma unroll
    for (u32 i = 0; i < HEAD_TOKENS; i++) {
      sums[i] = fmaf(x[head_token(p, i) * p.x_cols + row - head_row], weight, sums[i]);
    }
  }
#pragma unroll
  for (u32 i = 0; i < HEAD_TOKENS; i++) {
    if (has_token(p, i)) out[head_token(p, i) * p.out_cols] = sums[i];
  }
}
