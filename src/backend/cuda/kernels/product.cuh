// Activations times weights, on tensor cores: f16 by f16, summed in f32.
//
// Whatever the tile, an output is the same chain of instructions: 16 columns at a time in order within a
// slice of the columns, and then the slices in order. So one row and hundreds get the same bits.

// Rows of activations are padded with zeros to a multiple of this.
constexpr u32 SECTION = 64;

struct Preparation {
  const float* x;
  u16* values;
  float* scales;
  u32 cols, padded_cols;
};

// Scales a row by the power of two that brings its largest value just under 2^15, and rounds it to f16.
KERNEL prepare(Preparation p) {
  const float* x = p.x + (u64)blockIdx.x * p.cols;
  float largest = 0;
  for (u32 col = threadIdx.x; col < p.cols; col += blockDim.x) largest = fmaxf(largest, fabsf(x[col]));
  u32 exponent = min(max(__float_as_uint(across_block(largest, Greatest())) >> 23, 15u), 254u);
  float factor = __uint_as_float((2 * 127 + 14 - exponent) << 23);
  for (u32 col = threadIdx.x; col < p.padded_cols; col += blockDim.x) {
    p.values[(u64)blockIdx.x * p.padded_cols + col] = to_half(col < p.cols ? x[col] * factor : 0);
  }
  if (threadIdx.x == 0) p.scales[blockIdx.x] = __uint_as_float((exponent - 14) << 23);
}

struct Product {
  Weights weights;
  // `tokens` prepared rows, and their scales.
  const u16* x;
  const float* scales;
  // Each slice has `tokens` rows of its own here.
  float* out;
  u32 tokens, padded_cols, slice_cols, out_cols;
  // The shared memory of one tile of activations. There are two, after the tile of weights.
  u32 x_tile_bytes;
};

constexpr u32 PRODUCT_THREADS = 256;
// In each step, each thread decodes one run.
constexpr u32 TILE_VALUES = 32 * PRODUCT_THREADS;

// Where 16 bytes of a tile lie. They are shuffled within each 128, so that neither eight rows of one chunk
// (a matrix load) nor the same quarter of eight neighbouring runs (a store) meet in a bank.
template <u32 STEP>
DEVICE u32 chunk_offset(u32 row, u32 chunk) {
  return 2 * STEP * row + 16 * (chunk ^ row % 8 ^ (chunk >> 2 & 2) ^ chunk >> 4);
}

// A block multiplies SIDE rows of weights by SIDE tokens over one slice. Its warps are two by four.
template <u32 SIDE>
DEVICE void multiply(const Product& p) {
  constexpr u32 STEP = TILE_VALUES / SIDE, RUNS = STEP / 32, CHUNKS = STEP / 8, TILES = SIDE / 32;
  const Weights& w = p.weights;
  u8 *w_tile = shared_memory(), *x_tiles = w_tile + 2 * TILE_VALUES;
  u32 first_token = blockIdx.x * SIDE, first_row = blockIdx.y * SIDE;
  u32 begin = blockIdx.z * p.slice_cols, end = min(begin + p.slice_cols, p.padded_cols);
  u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 warp_row = warp % 2 * (SIDE / 2), warp_token = warp / 2 * (SIDE / 4);
  // What a tile holds for rows and tokens that do not exist reaches only sums that are not stored.
  bool multiplies = first_token + warp_token < p.tokens && first_row + warp_row < w.rows;
  u32 own_row = threadIdx.x / RUNS, own_run = threadIdx.x % RUNS;
  u32 row_runs = first_row + own_row < w.rows ? min(end, w.cols) / 32 : 0;

  Run stored = {};
  float sums[TILES][TILES][4] = {};
  u32 x_tile = 0;
  // The first turn only starts the loads of the second.
#pragma unroll 1
  for (u32 next = begin; next < end + STEP; next += STEP) {
    u32 col = next - STEP, run = col / 32 + own_run;
    if (next > begin) {
      u32 pairs[16] = {};
      if (run < row_runs) decode(pairs, stored, w, run);
#pragma unroll
      for (u32 i = 0; i < 16; i += 4) {
        *(uint4*)(w_tile + chunk_offset<STEP>(own_row, 4 * own_run + i / 4)) =
            make_uint4(pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]);
      }
    }
    if (next / 32 + own_run < row_runs) fetch(stored, w, first_row + own_row, next / 32 + own_run);
    finish_copies();
    __syncthreads();

    const u8* x = x_tiles + x_tile;
    x_tile ^= p.x_tile_bytes;
#pragma unroll
    for (u32 i = 0; i < 4; i++) {
      u32 token = threadIdx.x / CHUNKS + i * (SIDE / 4), chunk = threadIdx.x % CHUNKS;
      if (first_token + token < p.tokens && next + 8 * chunk < end) {
        const u16* from = p.x + (u64)(first_token + token) * p.padded_cols + next + 8 * chunk;
        start_copy(x_tiles + x_tile + chunk_offset<STEP>(token, chunk), from);
      }
    }

    if (next > begin && multiplies) {
#pragma unroll
      for (u32 chunk = 0; chunk < CHUNKS; chunk += 4) {
        if (chunk > 0 && 8 * chunk % SECTION == 0 && col + 8 * chunk >= end) break;
        u32 a[4], b[TILES][4];
#pragma unroll
        for (u32 n = 0; n < TILES; n++) {
          load_matrices(b[n], x + chunk_offset<STEP>(warp_token + 8 * n + lane % 8, chunk + lane / 8));
        }
#pragma unroll
        for (u32 k = 0; k < 4; k += 2) {
#pragma unroll
          for (u32 m = 0; m < TILES; m++) {
            load_matrices(a, w_tile + chunk_offset<STEP>(warp_row + 16 * m + lane % 16, chunk + k + lane / 16));
#pragma unroll
            for (u32 n = 0; n < TILES; n++) multiply_matrices(sums[m][n], a, b[n][k], b[n][k + 1]);
          }
        }
      }
    }
    __syncthreads();
  }

#pragma unroll
  for (u32 n = 0; n < 2 * TILES; n++) {
    u32 token = first_token + warp_token + n / 2 * 8 + lane % 4 * 2 + n % 2;
    if (token >= p.tokens) continue;
    float scale = p.scales[token];
    u32 row = first_row + warp_row + lane / 4;
    float* out = p.out + (u64)(blockIdx.z * p.tokens + token) * p.out_cols + row;
#pragma unroll
    for (u32 m = 0; m < 2 * TILES; m++) {
      if (row + 8 * m < w.rows) out[8 * m] = sums[m / 2][n / 2][m % 2 * 2 + n % 2] * scale;
    }
  }
}

// Blocks that share a multiprocessor take turns: one decodes while another multiplies.
KERNEL __launch_bounds__(PRODUCT_THREADS, 3) product_32(Product p) { multiply<32>(p); }
KERNEL __launch_bounds__(PRODUCT_THREADS, 2) product_64(Product p) { multiply<64>(p); }
KERNEL __launch_bounds__(PRODUCT_THREADS, 2) product_128(Product p) { multiply<128>(p); }

struct Slices {
  const float* parts;
  float* out;
  u32 slices, cols, out_cols;
};

KERNEL add_slices(Slices s) {
  u32 token = blockIdx.x, col = own_column();
  if (col >= s.cols) return;
  float sum = 0;
  for (u32 slice = 0; slice < s.slices; slice++) sum += s.parts[(u64)(slice * gridDim.x + token) * s.cols + col];
  s.out[(u64)token * s.out_cols + col] = sum;
}
