// Activations times weights that are decoded in registers. A plain product is a product by heads with one head.
//
// A row of weights is cut into at most 8 slices of whole steps of 64 columns. A slice is summed by a chain of 8 by 8
// matrix products, and the slices' sums are added in order. `multiply` and `multiply_tiles` differ only in who does
// which of those, so they give the same bits, whatever the number of tokens.

#define SLICES 8
// A threadgroup's tokens are so many matrices wide, and a SIMD-group's rows of weights so many high.
#define TOKEN_MATRICES 4
#define ROW_MATRICES 2

// Of each head's `stride` values or rows, `len` from `start` on.
struct Part {
  uint stride, start, len;
};

struct Product {
  Weights weights;
  Address x, out;
  Part from, own, to;
  uint tokens, x_cols, out_cols;
  // Which rows of the whole matrix the band holds.
  uint first_row, end_row;
};

// The head that the grid has in z.
struct Head {
  // Its own first row, and those that are in the band.
  uint origin, first, end;
  const device float* x;
  device float* out;
};

METAL_FUNC Head head_of(const thread Launch& l, Product a) {
  uint index = a.first_row / a.own.stride + l.group.z, origin = index * a.own.stride + a.own.start;
  Head head = {origin, max(origin, a.first_row), min(origin + a.own.len, a.end_row),
               floats_at(l, a.x) + index * a.from.stride + a.from.start, floats_at(l, a.out) + index * a.to.stride + a.to.start};
  return head;
}

METAL_FUNC uint slice_cols(Product a) { return (a.from.len + 64 * SLICES - 1) / (64 * SLICES) * 64; }

METAL_FUNC float4 load_inputs(Product a, Head head, uint token, uint col) {
  return token < a.tokens ? load_four(head.x + ulong(token) * a.x_cols, col, a.from.len) : float4(0.0f);
}

// A lane's share of a step: 16 columns of one row of each matrix of weights, and 8 columns of two tokens.
struct StepWeights {
  Run runs[ROW_MATRICES];
};

struct StepInputs {
  float4 fours[2][2];
};

struct Sums {
  Matrix of_rows[ROW_MATRICES];
};

METAL_FUNC void clear(thread Sums& sums) {
  UNROLL for (uint r = 0; r < ROW_MATRICES; r++) sums.of_rows[r] = matrix_of(0.0f, 0.0f);
}

// A row beyond the last repeats that one, and is not stored.
METAL_FUNC StepWeights decode_step(const thread Launch& l, Product a, Band band, Head head, uint first, uint col) {
  StepWeights weights;
  UNROLL for (uint r = 0; r < ROW_MATRICES; r++) {
    uint row = min(first + 8 * r + matrix_row(l.lane), head.end - 1);
    weights.runs[r] = decode(band, row - a.first_row, col + 16 * matrix_pair(l.lane));
  }
  return weights;
}

// Product `j` sums the step's columns j, j + 8, j + 16 and so on.
METAL_FUNC void multiply_step(thread Sums& sums, StepWeights weights, StepInputs x) {
  UNROLL for (uint j = 0; j < 8; j++) {
    Matrix inputs = matrix_of(x.fours[0][j / 4][j % 4], x.fours[1][j / 4][j % 4]);
    UNROLL for (uint r = 0; r < ROW_MATRICES; r++) {
      Matrix own = matrix_of(weights.runs[r].fours[j / 4][j % 4], weights.runs[r].fours[2 + j / 4][j % 4]);
      add_product(sums.of_rows[r], own, inputs);
    }
  }
}

METAL_FUNC void store_pair(const thread Launch& l, Product a, Head head, uint first_row, uint first_token, float2 pair) {
  uint row = first_row + matrix_row(l.lane), token = first_token + 2 * matrix_pair(l.lane);
  UNROLL for (uint i = 0; i < 2; i++) {
    if (row < head.end && token + i < a.tokens) head.out[ulong(token + i) * a.out_cols + row - head.origin] = pair[i];
  }
}

struct SliceSums {
  float2 pairs[SLICES][ROW_MATRICES][32];
};

// For few tokens: a threadgroup takes 16 rows, and each SIMD-group one slice of them.
METAL_FUNC void multiply(const thread Launch& l, Product a, threadgroup SliceSums& slices) {
  Head head = head_of(l, a);
  Band band = band_of(l, a.weights);
  uint first = head.first + 8 * ROW_MATRICES * l.group.y, first_token = 8 * TOKEN_MATRICES * l.group.x;
  if (first >= head.end) return;
  Sums sums[TOKEN_MATRICES];
  UNROLL for (uint t = 0; t < TOKEN_MATRICES; t++) clear(sums[t]);

  uint width = slice_cols(a), end = min((l.simdgroup + 1) * width, a.from.len);
  for (uint col = l.simdgroup * width; col < end; col += 64) {
    StepWeights weights = decode_step(l, a, band, head, first, col);
    UNROLL for (uint t = 0; t < TOKEN_MATRICES; t++) {
      if (first_token + 8 * t < a.tokens) {
        StepInputs x;
        UNROLL for (uint i = 0; i < 4; i++) {
          uint token = first_token + 8 * t + 2 * matrix_pair(l.lane) + i / 2;
          x.fours[i / 2][i % 2] = load_inputs(a, head, token, col + 8 * matrix_row(l.lane) + i % 2 * 4);
        }
        multiply_step(sums[t], weights, x);
      }
    }
  }

  UNROLL for (uint t = 0; t < TOKEN_MATRICES; t++) {
    if (first_token + 8 * t < a.tokens) {
      if (t > 0) share();
      UNROLL for (uint r = 0; r < ROW_MATRICES; r++) {
        float2 pair = pair_of(sums[t].of_rows[r]);
        slices.pairs[l.simdgroup][r][l.lane] = pair;
      }
      share();
      for (uint r = l.simdgroup; r < ROW_MATRICES; r += l.threads / 32) {
        float2 total = float2(0.0f);
        for (uint slice = 0; slice * width < a.from.len; slice++) total = total + slices.pairs[slice][r][l.lane];
        store_pair(l, a, head, first + 8 * r, first_token + 8 * t, total);
      }
    }
  }
}

// One more than a step's 16, so that tokens lie in different banks.
struct InputTile {
  float4 fours[8 * TOKEN_MATRICES][17];
};

// For many tokens: each SIMD-group takes 16 rows through every slice, and they share each step of the inputs.
METAL_FUNC void multiply_tiles(const thread Launch& l, Product a, threadgroup InputTile& tile) {
  Head head = head_of(l, a);
  Band band = band_of(l, a.weights);
  uint group_first = head.first + 8 * ROW_MATRICES * (l.threads / 32) * l.group.y;
  uint first = group_first + 8 * ROW_MATRICES * l.simdgroup, first_token = 8 * TOKEN_MATRICES * l.group.x;
  if (group_first >= head.end) return;
  float2 totals[TOKEN_MATRICES][ROW_MATRICES];
  UNROLL for (uint i = 0; i < TOKEN_MATRICES * ROW_MATRICES; i++) totals[i / ROW_MATRICES][i % ROW_MATRICES] = float2(0.0f);

  for (uint start = 0, width = slice_cols(a); start < a.from.len; start += width) {
    Sums sums[TOKEN_MATRICES];
    UNROLL for (uint t = 0; t < TOKEN_MATRICES; t++) clear(sums[t]);
    for (uint col = start; col < min(start + width, a.from.len); col += 64) {
      StepWeights weights = decode_step(l, a, band, head, first, col);
      share();
      for (uint i = l.index; i < 8 * TOKEN_MATRICES * 16; i += l.threads) {
        tile.fours[i / 16][i % 16] = load_inputs(a, head, first_token + i / 16, col + i % 16 * 4);
      }
      share();
      UNROLL for (uint t = 0; t < TOKEN_MATRICES; t++) {
        if (first_token + 8 * t < a.tokens && first < head.end) {
          StepInputs x;
          UNROLL for (uint i = 0; i < 4; i++) {
            x.fours[i / 2][i % 2] = tile.fours[8 * t + 2 * matrix_pair(l.lane) + i / 2][2 * matrix_row(l.lane) + i % 2];
          }
          multiply_step(sums[t], weights, x);
        }
      }
    }
    UNROLL for (uint t = 0; t < TOKEN_MATRICES; t++) {
      UNROLL for (uint r = 0; r < ROW_MATRICES; r++) totals[t][r] = totals[t][r] + pair_of(sums[t].of_rows[r]);
    }
  }

  UNROLL for (uint t = 0; t < TOKEN_MATRICES; t++) {
    UNROLL for (uint r = 0; r < ROW_MATRICES; r++) store_pair(l, a, head, first + 8 * r, first_token + 8 * t, totals[t][r]);
  }
}

// Inputs times the rows as they are. A SIMD-group takes 16 tokens and 64 columns through the head's rows, and goes
// on from `out` if the head began in an earlier band. A lane ends with 16 columns of one token in each matrix.
METAL_FUNC void multiply_transposed(const thread Launch& l, Product a) {
  Head head = head_of(l, a);
  Band band = band_of(l, a.weights);
  uint first_col = 64 * (l.group.y * (l.threads / 32) + l.simdgroup), col = first_col + 16 * matrix_pair(l.lane);
  if (head.first >= head.end || first_col >= a.to.len) return;
  uint first_token = 16 * l.group.x, token = first_token + matrix_row(l.lane);
  Matrix sums[2][8];
  UNROLL for (uint t = 0; t < 2; t++) {
    UNROLL for (uint i = 0; i < 4; i++) {
      float4 four = float4(0.0f);
      if (head.first > head.origin && token + 8 * t < a.tokens) {
        four = load_four(head.out + ulong(token + 8 * t) * a.out_cols, col + 4 * i, a.to.len);
      }
      sums[t][2 * i] = matrix_of(four.x, four.y);
      sums[t][2 * i + 1] = matrix_of(four.z, four.w);
    }
  }

  for (uint first = head.first; first < head.end; first += 8) {
    // A row beyond the last is read beyond its end, which gives zeros.
    uint row = first + matrix_row(l.lane);
    Run run = decode(band, row - a.first_row, row < head.end ? col : a.weights.cols);
    UNROLL for (uint t = 0; t < 2; t++) {
      if (first_token + 8 * t < a.tokens) {
        float2 pair = float2(0.0f);
        UNROLL for (uint i = 0; i < 2; i++) {
          uint own = first + 2 * matrix_pair(l.lane) + i;
          if (own < head.end && token + 8 * t < a.tokens) pair[i] = head.x[ulong(token + 8 * t) * a.x_cols + own - head.origin];
        }
        Matrix inputs = matrix_of(pair.x, pair.y);
        UNROLL for (uint j = 0; j < 8; j++) {
          add_product(sums[t][j], inputs, matrix_of(run.fours[j / 2][j % 2 * 2], run.fours[j / 2][j % 2 * 2 + 1]));
        }
      }
    }
  }

  UNROLL for (uint t = 0; t < 2; t++) {
    UNROLL for (uint i = 0; i < 4; i++) {
      float2 low = pair_of(sums[t][2 * i]), high = pair_of(sums[t][2 * i + 1]);
      if (token + 8 * t < a.tokens) {
        store_four(head.out + ulong(token + 8 * t) * a.out_cols, col + 4 * i, a.to.len, float4(low.x, low.y, high.x, high.y));
      }
    }
  }
}
