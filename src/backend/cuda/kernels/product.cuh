// Activations times weights, on tensor cores: f16 by f16, summed in f32.
//
// Whatever the tile, an output is the same chain of instructions: 16 columns at a time in order within a
// slice of the columns, and then the slices in order. So one row and hundreds get the same bits.

// Rows of activations are padded with zeros to a multiple of this.
constexpr u32 SECTION = 64;

struct Product {
  Weights weights;
  // Where the operand's first token has its result for the first row of weights.
  float* out;
  // If its slices run side by side: `tokens` rows for each of them, and how many are done in each tile.
  float* sums;
  u32* counters;
  u32 first_token, tokens, slice_cols, out_cols;
};

// The grid has tiles of tokens in x, and of rows in y. The low `slice_bits` of z are a slice, and the rest a product.
struct Products {
  Product products[32];
  // Prepared rows, and their scales.
  const u16* x;
  const float* scales;
  Decoder decoder;
  u32 padded_cols, slice_bits;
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

DEVICE u32 first_slice(const Products& all) { return blockIdx.z & (1 << all.slice_bits) - 1; }

// A warp's part of the tile's product over four chunks of columns.
template <u32 SIDE>
DEVICE void multiply_chunks(float (&sums)[SIDE / 32][SIDE / 32][4], const u8* w, const u8* x, u32 chunk) {
  constexpr u32 STEP = TILE_VALUES / SIDE, TILES = SIDE / 32;
  u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 row = warp % 2 * (SIDE / 2) + lane % 16, token = warp / 2 * (SIDE / 4) + lane % 8;
  u32 a[4], b[(TILES + 1) / 2][4];
  if (TILES == 1) load_matrices(b[0], x + chunk_offset<STEP>(token, chunk + lane / 8));
#pragma unroll
  for (u32 k = 0; k < 4; k += 2) {
    // Two tiles of tokens at a time, for one step of columns, take the fewest registers.
#pragma unroll
    for (u32 n = 0; 2 * n + 2 <= TILES; n++) {
      load_matrices(b[n], x + chunk_offset<STEP>(token + 16 * n + lane / 16 * 8, chunk + k + lane / 8 % 2));
    }
#pragma unroll
    for (u32 m = 0; m < TILES; m++) {
      load_matrices(a, w + chunk_offset<STEP>(row + 16 * m, chunk + k + lane / 16));
#pragma unroll
      for (u32 n = 0; n < TILES; n++) {
        u32 first = TILES == 1 ? k : n % 2 * 2;
        multiply_matrices(sums[m][n], a, b[n / 2][first], b[n / 2][first + 1]);
      }
    }
  }
}

// A block multiplies SIDE rows of weights by SIDE tokens over the slice that begins at a column. Its warps are
// two by four. With ANY_TYPE, the weights are those of decoder.cuh.
template <u32 SIDE, bool ANY_TYPE>
DEVICE void multiply_slice(const Products& all, const Product& p, u32 begin) {
  constexpr u32 STEP = TILE_VALUES / SIDE, RUNS = STEP / 32, CHUNKS = STEP / 8, TILES = SIDE / 32;
  const Weights& w = p.weights;
  u8 *w_tile = shared_memory(), *x_tiles = w_tile + 2 * TILE_VALUES;
  u32 first_token = blockIdx.x * SIDE, first_row = blockIdx.y * SIDE;
  u32 end = min(begin + p.slice_cols, all.padded_cols);
  u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 warp_row = warp % 2 * (SIDE / 2), warp_token = warp / 2 * (SIDE / 4);
  // What a tile holds for rows and tokens that do not exist reaches only sums that are not stored.
  bool multiplies = first_token + warp_token < p.tokens && first_row + warp_row < w.rows;
  u32 own_row = threadIdx.x / RUNS, own_run = threadIdx.x % RUNS;
  u32 row_runs = first_row + own_row < w.rows ? (min(end, w.cols) + 31) / 32 : 0;

  Run stored = {};
  float sums[TILES][TILES][4] = {};
  // The first turn only starts the loads of the second.
#pragma unroll 1
  for (u32 next = begin; next < end + STEP; next += STEP) {
    u32 col = next - STEP, run = col / 32 + own_run;
    if (next > begin && ANY_TYPE) {
#pragma unroll 1
      for (u32 i = 0; i < 4; i++) {
        uint4 pairs = make_uint4(0, 0, 0, 0);
        if (run < row_runs) pairs = eight_weights(w, all.decoder, first_row + own_row, 32 * run + 8 * i);
        *(uint4*)(w_tile + chunk_offset<STEP>(own_row, 4 * own_run + i)) = pairs;
      }
    } else if (next > begin) {
      u32 pairs[16] = {};
      if (run < row_runs) decode(pairs, stored, w, run);
#pragma unroll
      for (u32 i = 0; i < 16; i += 4) {
        *(uint4*)(w_tile + chunk_offset<STEP>(own_row, 4 * own_run + i / 4)) =
            make_uint4(pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]);
      }
    }
    if (!ANY_TYPE && next / 32 + own_run < row_runs) fetch(stored, w, first_row + own_row, next / 32 + own_run);
    finish_copies();
    __syncthreads();

    u32 x_tile = next / STEP % 2 * all.x_tile_bytes;
    const u8* x = x_tiles + (x_tile ^ all.x_tile_bytes);
    u32 token = threadIdx.x / CHUNKS, own_chunk = threadIdx.x % CHUNKS;
    const u16* from = all.x + (u64)(p.first_token + first_token + token) * all.padded_cols + next + 8 * own_chunk;
    // Every eighth token has the same shuffle.
    u8* to = x_tiles + x_tile + chunk_offset<STEP>(token, own_chunk);
#pragma unroll
    for (u32 i = 0; i < SIDE; i += SIDE / 4) {
      if (first_token + token + i < p.tokens && next + 8 * own_chunk < end) {
        start_copy(to + 2 * STEP * i, from + i * all.padded_cols);
      }
    }

    if (next > begin && multiplies) {
#pragma unroll(SIDE == 128 ? 1 : 8)
      for (u32 chunk = 0; chunk < CHUNKS; chunk += 4) {
        if (chunk > 0 && 8 * chunk % SECTION == 0 && col + 8 * chunk >= end) break;
        multiply_chunks<SIDE>(sums, w_tile, x, chunk);
      }
    }
    __syncthreads();
  }

  bool is_whole = p.slice_cols >= all.padded_cols;
#pragma unroll
  for (u32 n = 0; n < 2 * TILES; n++) {
    u32 token = first_token + warp_token + n / 2 * 8 + lane % 4 * 2 + n % 2;
    if (token >= p.tokens) continue;
    float scale = all.scales[p.first_token + token];
    u32 row = first_row + warp_row + lane / 4;
    float* out = p.sums ? p.sums + (u64)(first_slice(all) * p.tokens + token) * w.rows + row
                        : p.out + (u64)(p.first_token + token) * p.out_cols + row;
#pragma unroll
    for (u32 m = 0; m < 2 * TILES; m++) {
      if (row + 8 * m >= w.rows) continue;
      float sum = sums[m / 2][n / 2][m % 2 * 2 + n % 2] * scale;
      out[8 * m] = p.sums || is_whole ? sum : (begin > 0 ? out[8 * m] : 0) + sum;
    }
  }
}

// The last of a tile's blocks to finish adds up their slices, in order.
template <u32 SIDE>
DEVICE void add_slices(const Products& all, const Product& p) {
  u32 slices = (all.padded_cols + p.slice_cols - 1) / p.slice_cols, rows = p.weights.rows;
  u32* is_last = (u32*)shared_memory();
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) {
    u32 tile = blockIdx.y * ((p.tokens + SIDE - 1) / SIDE) + blockIdx.x;
    // It wraps to zero, ready for the next launch.
    *is_last = atomicInc(p.counters + tile, slices - 1) == slices - 1;
    __threadfence();
  }
  __syncthreads();
  u32 row = blockIdx.y * SIDE + threadIdx.x % SIDE, end = min((blockIdx.x + 1) * SIDE, p.tokens);
  if (!*is_last || row >= rows) return;
#pragma unroll 1
  for (u32 token = blockIdx.x * SIDE + threadIdx.x / SIDE; token < end; token += PRODUCT_THREADS / SIDE) {
    const volatile float* sums = p.sums + (u64)token * rows + row;
    float sum = 0;
    for (u32 slice = 0; slice < slices; slice++) sum += sums[(u64)slice * p.tokens * rows];
    p.out[(u64)(p.first_token + token) * p.out_cols + row] = sum;
  }
}

template <u32 SIDE, bool ANY_TYPE>
DEVICE void multiply(const Products& all) {
  const Product& p = all.products[blockIdx.z >> all.slice_bits];
  u32 begin = first_slice(all) * p.slice_cols;
  if (blockIdx.x * SIDE >= p.tokens || blockIdx.y * SIDE >= p.weights.rows || begin >= all.padded_cols) return;
#pragma unroll 1
  do {
    multiply_slice<SIDE, ANY_TYPE>(all, p, begin);
    begin += p.slice_cols;
  } while (!p.sums && begin < all.padded_cols);
  if (p.sums) add_slices<SIDE>(all, p);
}

// Blocks that share a multiprocessor take turns: one decodes while another multiplies.
KERNEL __launch_bounds__(PRODUCT_THREADS, 3) product_any(Products all) { multiply<32, true>(all); }
KERNEL __launch_bounds__(PRODUCT_THREADS, 3) product_32(Products all) { multiply<32, false>(all); }
KERNEL __launch_bounds__(PRODUCT_THREADS, 2) product_64(Products all) { multiply<64, false>(all); }
// Turing's shared memory holds only one of these.
KERNEL __launch_bounds__(PRODUCT_THREADS, __CUDA_ARCH__ >= 800 ? 2 : 1) product_128(Products all) { multiply<128, false>(all); }
