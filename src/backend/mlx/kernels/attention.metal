// Attention over pages, in blocks of 64 positions that are aligned to the sequence's start.
//
// A block's softmax is taken against its own greatest score, so it depends on no other block. Blocks are then folded
// in order into the softmax so far. So the bits are the same whether `attend` folds them as it goes, or leaves them
// for `fold_blocks`, and wherever a context is cut. Scores are to base two.
//
// A query is one head of one row. A threadgroup of 4 SIMD-groups takes QUERY_MATRICES times 8 that share their keys.

#define QUERIES (8 * QUERY_MATRICES)
#define KEY_FOURS ((HEAD_DIM + 31) / 32 * 8)
#define VALUE_FOURS ((VALUE_DIM + 3) / 4)
// A SIMD-group sums so many runs of 16 dimensions of the values.
#define VALUE_RUNS ((VALUE_DIM + 63) / 64)
#define PART_BYTES (32 * HEAD_BYTES)
#define LOWEST (-3.0e38f)
#define OPENS 1u
#define CLOSES 2u

struct Tile {
  // In the list of rows.
  uint first_row, rows;
  uint first_block, blocks;
  // In the list of pages: the first block's first, and the last that there is.
  uint first_page, last_page;
  uint flags;
  // How many blocks the tiles before it leave in `partials`.
  uint earlier_blocks;
};

// A row of the pass, and the positions that it sees.
struct Row {
  uint row, first, end;
};

struct Attention {
  Address q, sinks, state, out, partials;
  uint tiles, rows, pages;
  // The heads that share their keys take `shares` threadgroups.
  uint heads, kv_heads, shares;
  // With `partials`, a threadgroup takes so many blocks.
  uint run;
  float scale;
};

struct Query {
  bool is_real;
  uint head;
  // Among those of all rows.
  ulong index;
  uint first, end;
};

METAL_FUNC Query query_of(const thread Launch& l, Attention a, Tile tile, uint own) {
  uint sharing = a.heads / a.kv_heads, at = l.group.y % a.shares * QUERIES + own;
  uint head = l.group.y / a.shares * sharing + at % sharing;
  bool is_real = at / sharing < tile.rows;
  Row row = item<Row>(l, a.rows, tile.first_row + (is_real ? at / sharing : 0u));
  Query query = {is_real, head, ulong(row.row) * a.heads + head, row.first, is_real ? row.end : 0u};
  return query;
}

METAL_FUNC float4 load_query(const thread Launch& l, Attention a, Query query, uint dim) {
  return query.is_real ? load_four(floats_at(l, a.q) + query.index * HEAD_DIM, dim, HEAD_DIM) : float4(0.0f);
}

// Four dimensions of one head in a slot, with zeros beyond those that are stored.
METAL_FUNC float4 load_stored(const device uchar* head, uint dim) {
  if (HEAD_DIM % 64 != 0 && dim >= HEAD_DIM) return float4(0.0f);
  if (SCALES_START == 0) return float4(*(const device half4*)(head + 2 * dim));
  float scale = float(((const device half*)(head + SCALES_START))[dim / 32]);
  return float4(half4(float4(*(const device char4*)(head + dim)) * scale));
}

// A latent value is its key, so the NaN that marks a key must not reach the rows that do not see it.
METAL_FUNC float4 load_value(const device uchar* head, uint dim) {
  float4 four = load_stored(head, dim);
  return IS_LATENT && dim < 32 && isnan(four.x) ? float4(0.0f) : four;
}

struct Softmax {
  float greatest, total;
};

// A sink is a first score, with a weight of one and no value.
METAL_FUNC Softmax softmax_so_far(const thread Launch& l, Attention a, Tile tile, Query query) {
  Softmax softmax = {LOWEST, 0.0f};
  if (query.is_real && (tile.flags & OPENS) == 0) {
    softmax.greatest = floats_at(l, a.state)[2 * query.index];
    softmax.total = floats_at(l, a.state)[2 * query.index + 1];
  } else if (query.is_real && is_given(a.sinks)) {
    softmax.greatest = floats_at(l, a.sinks)[query.head] * 1.44269504f;
    softmax.total = 1.0f;
  }
  return softmax;
}

METAL_FUNC float4 sums_so_far(const thread Launch& l, Attention a, Tile tile, Query query, uint dim) {
  if (!query.is_real || (tile.flags & OPENS) != 0) return float4(0.0f);
  return load_four(floats_at(l, a.out) + query.index * VALUE_DIM, dim, VALUE_DIM);
}

// Exactly one for equal scores, so that a block which a row does not see changes nothing.
METAL_FUNC float weight_of(float score, float greatest) { return score == greatest ? 1.0f : precise::exp2(score - greatest); }

// Returns the factors of the sums so far and of the block's.
METAL_FUNC float2 fold(thread Softmax& softmax, float greatest, float total) {
  float after = fmax(softmax.greatest, greatest);
  float2 factors = float2(weight_of(softmax.greatest, after), weight_of(greatest, after));
  softmax.greatest = after;
  softmax.total = fma(total, factors.y, softmax.total * factors.x);
  return factors;
}

METAL_FUNC float4 fold_sums(float4 so_far, float4 block, float2 factors) { return fma(block, float4(factors.y), so_far * factors.x); }

METAL_FUNC void store_softmax(const thread Launch& l, Attention a, Query query, Softmax softmax) {
  floats_at(l, a.state)[2 * query.index] = softmax.greatest;
  floats_at(l, a.state)[2 * query.index + 1] = softmax.total;
}

// An unseen slot may have changed the sign of a zero, which adding zero undoes.
METAL_FUNC void store_sums(const thread Launch& l, Attention a, Tile tile, Query query, uint dim, float4 sums, float total) {
  if ((tile.flags & CLOSES) != 0) sums = sums / total + float4(0.0f);
  store_four(floats_at(l, a.out) + query.index * VALUE_DIM, dim, VALUE_DIM, sums);
}

// A query's sums for one block, and then its greatest score and its total.
METAL_FUNC device float4* partial_of(const thread Launch& l, Attention a, Tile tile, uint block, uint own) {
  ulong index = (ulong(tile.earlier_blocks + block) * a.kv_heads * a.shares + l.group.y) * QUERIES + own;
  return (device float4*)bytes_at(l, a.partials) + index * (VALUE_FOURS + 1);
}

// Each row has one more than it needs, so that rows lie in different banks.
struct AttentionTile {
  float4 queries[HOLDS_QUERIES ? QUERIES : 1][KEY_FOURS + 1];
  float4 scores[QUERIES][17];
  float2 factors[QUERIES];
};

// A SIMD-group scores 16 positions. `keys` is the first of them.
METAL_FUNC void score_block(const thread Launch& l, Attention a, Tile tile, threadgroup AttentionTile& held, const device uchar* keys) {
  uint row = matrix_row(l.lane), pair = matrix_pair(l.lane);
  Matrix scores[QUERY_MATRICES][2];
  UNROLL for (uint i = 0; i < 2 * QUERY_MATRICES; i++) scores[i / 2][i % 2] = matrix_of(0.0f, 0.0f);
  for (uint dim = 0; dim < HEAD_DIM; dim += 32) {
    float4 key[2][2];
    UNROLL for (uint i = 0; i < 4; i++) key[i / 2][i % 2] = load_stored(keys + (i / 2 * 8 + row) * HEAD_BYTES, dim + 8 * pair + i % 2 * 4);
    UNROLL for (uint m = 0; m < QUERY_MATRICES; m++) {
      float4 q[2];
      UNROLL for (uint i = 0; i < 2; i++) {
#if HOLDS_QUERIES
        q[i] = held.queries[8 * m + 2 * pair + i][dim / 4 + row];
#else
        q[i] = load_query(l, a, query_of(l, a, tile, 8 * m + 2 * pair + i), dim + 4 * row);
#endif
      }
      // Product `j` sums dimensions j, j + 4, j + 8 and so on.
      UNROLL for (uint j = 0; j < 4; j++) {
        Matrix queries = matrix_of(q[0][j], q[1][j]);
        UNROLL for (uint k = 0; k < 2; k++) add_product(scores[m][k], matrix_of(key[k][0][j], key[k][1][j]), queries);
      }
    }
  }
  UNROLL for (uint i = 0; i < 2 * QUERY_MATRICES; i++) {
    float2 two = pair_of(scores[i / 2][i % 2]);
    uint own = i / 2 * 8 + 2 * pair, position = 16 * l.simdgroup + i % 2 * 8 + row;
    ((threadgroup float*)held.scores[own])[position] = two.x;
    ((threadgroup float*)held.scores[own + 1])[position] = two.y;
  }
}

// Sixteen lanes turn a query's scores into weights. Returns the greatest score and the total.
METAL_FUNC float2 weigh_block(const thread Launch& l, Attention a, threadgroup AttentionTile& held, uint own, uint2 seen, uint block) {
  float4 scores = held.scores[own][l.lane % 16];
  uint position = 64 * block + l.lane % 16 * 4;
  bool is_seen[4];
  float greatest = LOWEST, total = 0.0f;
  UNROLL for (uint i = 0; i < 4; i++) {
    is_seen[i] = seen.x <= position + i && position + i < seen.y;
    scores[i] = scores[i] * a.scale;
    if (is_seen[i]) greatest = fmax(greatest, scores[i]);
  }
  UNROLL for (uint distance = 1; distance < 16; distance *= 2) greatest = fmax(greatest, simd_shuffle_xor(greatest, ushort(distance)));
  UNROLL for (uint i = 0; i < 4; i++) {
    scores[i] = is_seen[i] ? precise::exp2(scores[i] - greatest) : 0.0f;
    total += scores[i];
  }
  UNROLL for (uint distance = 1; distance < 16; distance *= 2) total += simd_shuffle_xor(total, ushort(distance));
  held.scores[own][l.lane % 16] = scores;
  return float2(greatest, total);
}

// The grid is tiles, by heads of keys and their shares, by runs of blocks.
METAL_FUNC void attend(const thread Launch& l, Attention a, threadgroup AttentionTile& held) {
  Tile tile = item<Tile>(l, a.tiles, l.group.x);
  bool folds = !is_given(a.partials);
  uint first = folds ? 0u : l.group.z * a.run, end = folds ? tile.blocks : min(first + a.run, tile.blocks);
  if (!folds && first >= end) return;
  // A thread weighs for query `weighed` of each matrix, and sums values for query `row` of each.
  uint weighed = l.index / 16, row = matrix_row(l.lane), pair = matrix_pair(l.lane);
  uint first_dim = 16 * VALUE_RUNS * l.simdgroup;
  Softmax softmax[QUERY_MATRICES];
  uint2 seen[QUERY_MATRICES];
  bool is_real[QUERY_MATRICES];
  float4 sums[QUERY_MATRICES][VALUE_RUNS];
  UNROLL for (uint m = 0; m < QUERY_MATRICES; m++) {
    Query query = query_of(l, a, tile, 8 * m + weighed), summed = query_of(l, a, tile, 8 * m + row);
#if HOLDS_QUERIES
    for (uint i = l.index % 16; i < KEY_FOURS; i += 16) held.queries[8 * m + weighed][i] = load_query(l, a, query, 4 * i);
#endif
    seen[m] = uint2(query.first, query.end);
    is_real[m] = summed.is_real;
    query.is_real = query.is_real && folds;
    summed.is_real = summed.is_real && folds;
    softmax[m] = softmax_so_far(l, a, tile, query);
    UNROLL for (uint r = 0; r < VALUE_RUNS; r++) sums[m][r] = sums_so_far(l, a, tile, summed, first_dim + 16 * r + 4 * pair);
  }
  // The state is read by sixteen lanes, and written again by one.
  threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup);

  for (uint block = first; block < end; block++) {
    const device uchar* pages[2];
    UNROLL for (uint i = 0; i < 2; i++) {
      Address page = item<Address>(l, a.pages, min(tile.first_page + 2 * block + i, tile.last_page));
      pages[i] = bytes_at(l, page) + ulong(l.group.y / a.shares) * PART_BYTES;
    }
    score_block(l, a, tile, held, (l.simdgroup < 2 ? pages[0] : pages[1]) + l.simdgroup % 2 * 16 * HEAD_BYTES);
    share();

    UNROLL for (uint m = 0; m < QUERY_MATRICES; m++) {
      float2 own = weigh_block(l, a, held, 8 * m + weighed, seen[m], tile.first_block + block);
      float2 factors = fold(softmax[m], own.x, own.y);
      if (l.index % 16 == 0) {
        held.factors[8 * m + weighed] = factors;
        if (!folds && seen[m].y != 0) partial_of(l, a, tile, block, 8 * m + weighed)[VALUE_FOURS] = float4(own.x, own.y, 0.0f, 0.0f);
      }
    }
    share();

    ulong values = IS_LATENT ? ulong(0) : ulong(a.kv_heads) * PART_BYTES;
    UNROLL for (uint r = 0; r < VALUE_RUNS; r++) {
      uint dim = first_dim + 16 * r + 4 * pair;
      if (first_dim + 16 * r < VALUE_DIM) {
        Matrix products[QUERY_MATRICES][2];
        UNROLL for (uint i = 0; i < 2 * QUERY_MATRICES; i++) products[i / 2][i % 2] = matrix_of(0.0f, 0.0f);
        UNROLL for (uint eight = 0; eight < 8; eight++) {
          float4 four = load_value(pages[eight / 4] + values + (eight % 4 * 8 + row) * HEAD_BYTES, dim);
          Matrix low = matrix_of(four.x, four.y), high = matrix_of(four.z, four.w);
          UNROLL for (uint m = 0; m < QUERY_MATRICES; m++) {
            float2 two = ((const threadgroup float2*)held.scores[8 * m + row])[4 * eight + pair];
            Matrix weights = matrix_of(two.x, two.y);
            add_product(products[m][0], weights, low);
            add_product(products[m][1], weights, high);
          }
        }
        UNROLL for (uint m = 0; m < QUERY_MATRICES; m++) {
          float2 low = pair_of(products[m][0]), high = pair_of(products[m][1]), factors = held.factors[8 * m + row];
          float4 four = float4(low.x, low.y, high.x, high.y);
          sums[m][r] = fold_sums(sums[m][r], four, factors);
          if (!folds && is_real[m] && dim < VALUE_DIM) partial_of(l, a, tile, block, 8 * m + row)[dim / 4] = four;
        }
      }
    }
    share();
  }
  if (!folds) return;

  UNROLL for (uint m = 0; m < QUERY_MATRICES; m++) {
    if (l.index % 16 == 0) {
      Query query = query_of(l, a, tile, 8 * m + weighed);
      if (query.is_real) store_softmax(l, a, query, softmax[m]);
      held.factors[8 * m + weighed] = float2(softmax[m].total);
    }
  }
  share();
  UNROLL for (uint m = 0; m < QUERY_MATRICES; m++) {
    Query query = query_of(l, a, tile, 8 * m + row);
    float2 totals = held.factors[8 * m + row];
    UNROLL for (uint r = 0; r < VALUE_RUNS; r++) {
      if (query.is_real) store_sums(l, a, tile, query, first_dim + 16 * r + 4 * pair, sums[m][r], totals.x);
    }
  }
}

// The grid is that of `attend`, with a query in z.
METAL_FUNC void fold_blocks(const thread Launch& l, Attention a) {
  Tile tile = item<Tile>(l, a.tiles, l.group.x);
  Query query = query_of(l, a, tile, l.group.z);
  if (!query.is_real) return;
  Softmax before = softmax_so_far(l, a, tile, query);
  threadgroup_barrier(mem_flags::mem_device);
  for (uint four = l.index; four < VALUE_FOURS; four += l.threads) {
    Softmax softmax = before;
    float4 sums = sums_so_far(l, a, tile, query, 4 * four);
    for (uint block = 0; block < tile.blocks; block++) {
      const device float4* partial = partial_of(l, a, tile, block, l.group.z);
      float4 own = partial[VALUE_FOURS], values = partial[four];
      sums = fold_sums(sums, values, fold(softmax, own.x, own.y));
    }
    if (four == 0) store_softmax(l, a, query, softmax);
    store_sums(l, a, tile, query, 4 * four, sums, softmax.total);
  }
}
