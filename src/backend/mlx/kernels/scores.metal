// An indexer's scores, for keys of WIDTH values.

#define STEPS ((WIDTH + 31) / 32)

struct Scoring {
  // No weights stand for ones.
  Address q, weights, out;
  uint keys, count, heads, rows, out_cols;
  // A threadgroup takes so many rows.
  uint run;
};

// A SIMD-group holds 16 keys in registers, and multiplies them by 8 heads of a row at a time.
METAL_FUNC void score_entries(const thread Launch& l, Scoring a) {
  uint first_key = 16 * (l.group.x * (l.threads / 32) + l.simdgroup), row = matrix_row(l.lane), pair = matrix_pair(l.lane);
  if (first_key >= a.count) return;
  half keys[2][STEPS][8];
  UNROLL for (uint k = 0; k < 2; k++) {
    const device half* key = (const device half*)bytes_at(l, item<Address>(l, a.keys, min(first_key + 8 * k + row, a.count - 1)));
    UNROLL for (uint i = 0; i < 8 * STEPS; i++) {
      uint dim = i / 8 * 32 + 8 * pair + i % 8;
      keys[k][i / 8][i % 8] = dim < WIDTH ? key[dim] : half(0.0f);
    }
  }

  for (uint own = l.group.y * a.run; own < min((l.group.y + 1) * a.run, a.rows); own++) {
    float2 totals = float2(0.0f);
    for (uint first_head = 0; first_head < a.heads; first_head += 8) {
      uint head = first_head + 2 * pair;
      ulong index = ulong(own) * a.heads + head;
      Matrix scores[2];
      UNROLL for (uint k = 0; k < 2; k++) scores[k] = matrix_of(0.0f, 0.0f);
      UNROLL for (uint s = 0; s < STEPS; s++) {
        float4 q[2];
        UNROLL for (uint i = 0; i < 2; i++) {
          q[i] = head + i < a.heads ? load_four(floats_at(l, a.q) + (index + i) * WIDTH, 32 * s + 4 * row, WIDTH) : float4(0.0f);
        }
        UNROLL for (uint j = 0; j < 4; j++) {
          Matrix queries = matrix_of(q[0][j], q[1][j]);
          UNROLL for (uint k = 0; k < 2; k++) add_product(scores[k], matrix_of(float(keys[k][s][j]), float(keys[k][s][4 + j])), queries);
        }
      }
      UNROLL for (uint k = 0; k < 2; k++) {
        float2 two = pair_of(scores[k]);
        UNROLL for (uint i = 0; i < 2; i++) {
          if (head + i < a.heads) {
            float weight = is_given(a.weights) ? floats_at(l, a.weights)[index + i] : 1.0f;
            totals[k] = fma(weight, fmax(two[i], 0.0f), totals[k]);
          }
        }
      }
    }
    // The four lanes of a row of a matrix.
    totals = totals + simd_shuffle_xor(totals, ushort(1));
    totals = totals + simd_shuffle_xor(totals, ushort(8));
    UNROLL for (uint k = 0; k < 2; k++) {
      uint key = first_key + 8 * k + row;
      if (pair == 0 && key < a.count) floats_at(l, a.out)[ulong(own) * a.out_cols + key] = totals[k];
    }
  }
}
