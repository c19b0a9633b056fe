// Attention on tensor cores. A thread block takes a *tile* of up to 64 queries, which are some heads of one KV head
// in some rows of one sequence. It goes through their positions a block at a time, and multiplies by one stage
// while the next arrives. A warp has 16 queries, and each of its threads has a part of two of them.
//
// Tensor cores give a query the same bits in any row of a matrix, and a position always has the same column. A
// position that a query does not see has a weight of zero. So a query's neighbours change nothing.

struct QueryTile {
  u32 first_row, end_row, first_range, end_range;
  // It leaves a partial result for each block, for `join_blocks`.
  u32 is_split;
};

struct Attention {
  AttentionResults results;
  const float* q;
  const QueryTile* tiles;
  const KeyRange* ranges;
  PageTables tables;
  PageLayout layout;
  // The heads that share a KV head; how many tiles side by side they make; and the most in one of those.
  u32 group, head_sets, tile_heads;
  // Of a query in shared memory: a multiple of 128.
  u32 query_bytes;
  float scale;
};

// One of a thread's two queries.
struct Query {
  // Its index in the table of rows, or all ones if the tile ends before it.
  u32 row, head;
  // What undoes the scaling of its f16 form.
  float factor;
  Softmax softmax;
  // The positions that it sees, counted from the current block's first.
  int first, end;

  __device__ bool exists() const { return row != ~0u; }
  __device__ bool sees_block() const { return first < (int)BLOCK_POSITIONS && end > 0; }
};

// Four lanes scale a query into the range of f16, and put it in row `index`. Returns its factor.
template <bool ALIGNED>
DEVICE float prepare_query(const Attention& a, const Query& query, u8* queries, u32 index, bool writes) {
  // The loads of a stage's width are in flight at once.
  constexpr u32 AHEAD = ALIGNED ? 8 : 1;
  u32 len = query.exists() ? a.layout.head_dim : 0, own = threadIdx.x % 4 * 4;
  u64 row = query.exists() ? a.results.rows[query.row].row : 0;
  const float* q = a.q + (row * a.results.heads + query.head) * len;
  float largest = 0, scale = a.scale * LOG2_E;
#pragma unroll 1
  for (u32 first = own; first < len; first += 16 * AHEAD) {
#pragma unroll
    for (u32 i = 0; i < AHEAD; i++) largest = fmaxf(largest, largest_of(load_four<ALIGNED>(q, first + 16 * i, len)));
  }
  HalfRange range = half_range(across_lanes<1, 2>(largest, Greatest()) * fabsf(scale));
  auto pair = [&](float x, float y) { return to_pair(x * scale * range.into, y * scale * range.into); };
  u32 padded_len = writes ? (len + 31) / 32 * 32 : 0;
#pragma unroll 1
  for (u32 first = own; first < padded_len; first += 16 * AHEAD) {
    float4 fours[AHEAD];
#pragma unroll
    for (u32 i = 0; i < AHEAD; i++) fours[i] = load_four<ALIGNED>(q, first + 16 * i, len);
#pragma unroll
    for (u32 i = 0; i < AHEAD; i++) {
      u32 dim = first + 16 * i;
      uint2 halves = make_uint2(pair(fours[i].x, fours[i].y), pair(fours[i].z, fours[i].w));
      u8* unit = queries + index * a.query_bytes + swizzled(index, dim / 8);
      if (dim < padded_len) *(uint2*)(unit + dim % 8 * 2) = halves;
    }
  }
  return range.back;
}

// Adds one stage's dimensions to the scores of TILES times eight positions.
template <u32 TILES>
DEVICE void add_scores(float (&scores)[TILES][4], const u8* query, u32 query_index, const u8* keys, u32 units) {
  u32 lane = threadIdx.x % 32;
#pragma unroll 1
  for (u32 unit = 0; unit < units; unit += 4) {
    const u8* key = keys + (lane % 8 * STAGE_ROW_BYTES + swizzled(lane, unit + lane / 8));
    u32 q[2][4];
    load_matrices(q[0], query + swizzled(query_index, unit + lane / 16));
    load_matrices(q[1], query + swizzled(query_index, unit + 2 + lane / 16));
    // Products that follow each other have different sums, so that none waits for the last.
#pragma unroll
    for (u32 first = 0; first < TILES; first += 4) {
      u32 k[4][4];
#pragma unroll
      for (u32 n = 0; n < 4; n++) load_matrices(k[n], key + 8 * (first + n) * STAGE_ROW_BYTES);
#pragma unroll
      for (u32 n = 0; n < 4; n++) multiply_matrices(scores[first + n], q[0], k[n][0], k[n][1]);
#pragma unroll
      for (u32 n = 0; n < 4; n++) multiply_matrices(scores[first + n], q[1], k[n][2], k[n][3]);
    }
  }
}

// Turns a block's scores into f16 weights, and joins it to the softmax of each query that sees it.
DEVICE void weigh_block(u32 (&weights)[4][4], Blend (&blends)[2], float (&scores)[8][4], Query (&own)[2]) {
  float greatest[2], totals[4] = {};
#pragma unroll
  for (u32 h = 0; h < 2; h++) {
    if (own[h].first > 0 || own[h].end < (int)BLOCK_POSITIONS) {
      int own_first = threadIdx.x % 4 * 2, first = own[h].first - own_first, end = own[h].end - own_first;
#pragma unroll
      for (int i = 0; i < 16; i++) {
        int offset = i / 2 * 8 + i % 2;
        if (offset < first || offset >= end) scores[i / 2][2 * h + i % 2] = minus_infinity();
      }
    }
    greatest[h] = scores[0][2 * h];
#pragma unroll
    for (u32 i = 1; i < 16; i++) greatest[h] = fmaxf(greatest[h], scores[i / 2][2 * h + i % 2]);
    greatest[h] = across_lanes<1, 2>(greatest[h], Greatest()) * own[h].factor;
    auto weight = [&](float score) { return power_of_two(fmaf(score, own[h].factor, -greatest[h])); };
#pragma unroll
    for (u32 n = 0; n < 8; n++) {
      weights[n / 2][n % 2 * 2 + h] = to_pair(weight(scores[n][2 * h]), weight(scores[n][2 * h + 1]));
    }
  }
  // A matrix of ones gives every lane the total of the weights as they were rounded.
  constexpr u32 ONES = 0x3c003c00;
#pragma unroll
  for (u32 k = 0; k < 4; k++) multiply_matrices(totals, weights[k], ONES, ONES);
#pragma unroll
  for (u32 h = 0; h < 2; h++) {
    blends[h] = own[h].sees_block() ? join(own[h].softmax, {greatest[h], totals[2 * h]}) : Blend{1, 0};
  }
}

// Adds a block's weighted values to the sums of TILES units, of which a stage has the first `units`.
template <u32 TILES>
DEVICE void add_values(float (&sums)[TILES][4], const u32 (&weights)[4][4], const Blend (&blends)[2],
                       const Query (&own)[2], const u8* values, u32 first_unit, u32 units) {
  u32 lane = threadIdx.x % 32, own_row = anew(lane * STAGE_ROW_BYTES + swizzled(lane, first_unit));
#pragma unroll
  for (u32 first = 0; first < TILES; first += 4) {
    if (first_unit + first >= units) break;
    float block[4][4] = {};
#pragma unroll
    for (u32 half = 0; half < 2; half++) {
      u32 v[4][4];
#pragma unroll
      for (u32 n = 0; n < 4; n++) {
        // The swizzle moves a unit only within its eight.
        u32 unit = first + n;
        load_transposed(v[n], values + (own_row ^ 16 * (unit % 8)) + (unit / 8 * 128 + 32 * half * STAGE_ROW_BYTES));
      }
#pragma unroll
      for (u32 n = 0; n < 4; n++) multiply_matrices(block[n], weights[2 * half], v[n][0], v[n][1]);
#pragma unroll
      for (u32 n = 0; n < 4; n++) multiply_matrices(block[n], weights[2 * half + 1], v[n][2], v[n][3]);
    }
#pragma unroll
    for (u32 i = 0; i < 16; i++) {
      float& sum = sums[first + i / 4][i % 4];
      if (own[i % 4 / 2].sees_block()) sum = fmaf(block[i / 4][i % 4], blends[i % 4 / 2].weight, sum);
    }
  }
}

// A weight of zero does not hide a value that is not finite. So where queries differ in what they see, such values
// are cleared, and those queries that do see one get a total of NaN. It includes the barrier that a stage needs.
template <u32 THREADS>
DEVICE void isolate_non_finite(u8* values, u32 units, Query (&own)[2]) {
  if (!__syncthreads_or(find_non_finite<THREADS>(values, units, false))) return;
#pragma unroll
  for (u32 h = 0; h < 2; h++) {
    if (rows_have_non_finite(values, units, own[h].first, own[h].end)) own[h].softmax.total = __uint_as_float(~0u);
  }
  __syncthreads();
  find_non_finite<THREADS>(values, units, true);
  __syncthreads();
}

// Calls `visit` with each pair of the sums that a thread has of its query `h`, and how many dimensions that pair lies
// after its first. Constant offsets take no registers.
template <u32 STAGES, u32 TILES, class Visit>
DEVICE void each_pair(float (&sums)[STAGES][TILES][4], u32 h, Visit visit) {
#pragma unroll
  for (u32 i = 0; i < STAGES * TILES; i++) {
    u32 stage = i / TILES, n = i % TILES;
    visit(sums[stage][n][2 * h], sums[stage][n][2 * h + 1], int(8 * (stage * STAGE_UNITS + n)));
  }
}

// SHARES warps have the same queries. Each scores a share of a block's positions, and sums a share of each of the
// STAGES stages of values. The grid is tiles, by sets of heads, by slices.
template <u32 SHARES, u32 STAGES>
DEVICE void attend(const Attention& a) {
  constexpr u32 THREADS = 128 * SHARES, KEY_TILES = 8 / SHARES, VALUE_TILES = STAGE_UNITS / SHARES;
  const PageLayout& l = a.layout;
  const AttentionResults& r = a.results;
  const QueryTile tile = a.tiles[blockIdx.x];
  u32 lane = threadIdx.x % 32, share = threadIdx.x / 32 % SHARES, first_query = threadIdx.x / (32 * SHARES) * 16;
  u32 kv_head = blockIdx.y / a.head_sets, in_group = blockIdx.y % a.head_sets * a.tile_heads;
  u32 heads = min(a.tile_heads, a.group - in_group), count = (tile.end_row - tile.first_row) * heads;
  u32 key_part = kv_head * l.parts * l.part_bytes, value_part = key_part + (l.parts - 1) * l.part_bytes;
  u32 slice_unit = blockIdx.z * SLICE_DIMS / 8, value_units = (r.value_dim + 7) / 8;
  // Rows beyond the tile's queries repeat the last, so that they need no memory.
  u32 query_index = min(first_query + lane % 16, count - 1);
  u8 *stages = shared_memory(), *queries = stages + 2 * STAGE_BYTES;

  if (tile.first_range < tile.end_range) {
    const KeyRange range = a.ranges[tile.first_range];
    start_stage<THREADS>(stages, a.tables, l, range, first_block(range), key_part, 0);
  }
  Query own[2];
#pragma unroll
  for (u32 h = 0; h < 2; h++) {
    u32 index = first_query + 8 * h + lane / 4, head = kv_head * a.group + in_group + index % heads;
    own[h] = {index < count ? tile.first_row + index / heads : ~0u, head, 0, {minus_infinity(), 0}, 0, 0};
    own[h].factor = l.head_dim % 4 ? prepare_query<false>(a, own[h], queries, index, h % SHARES == share)
                                   : prepare_query<true>(a, own[h], queries, index, h % SHARES == share);
  }

  float sums[STAGES][VALUE_TILES][4] = {};
  u32 first_dim = 8 * (slice_unit + share * VALUE_TILES) + lane % 4 * 2;
  int dims_left = r.value_dim - first_dim;
#pragma unroll
  for (u32 h = 0; h < 2; h++) {
    if (tile.is_split || !own[h].exists()) continue;
    QueryRow row = r.rows[own[h].row];
    own[h].softmax = resume_softmax(r, row, own[h].head);
    if (row.flags & ROW_OPENS) continue;
    const float* out = sums_of(r, row, own[h].head) + first_dim;
    each_pair(sums, h, [&](float& first, float& second, int dim) {
      if (dim < dims_left) first = out[dim];
      if (dim + 1 < dims_left) second = out[dim + 1];
    });
  }

  // The stage that is arriving.
  u32 next = 0;
#pragma unroll 1
  for (u32 index = tile.first_range; index < tile.end_range; index++) {
    const KeyRange range = a.ranges[index];
    u32 base = first_block(range);
    if (index > tile.first_range) start_stage_by_rows<THREADS>(stages + next, a.tables, l, range, base, key_part, 0);
#pragma unroll
    for (u32 h = 0; h < 2; h++) {
      own[h].first = own[h].end = 0;
      if (own[h].row < range.first_row || own[h].row >= range.end_row) continue;
      const QueryRow& row = r.rows[anew(own[h].row)];
      own[h].first = row.first - base, own[h].end = row.end - base;
    }

#pragma unroll 1
    for (; base < range.end; base += BLOCK_POSITIONS) {
      u32 end = base + BLOCK_POSITIONS;
      bool multiplies = __any_sync(~0u, own[0].sees_block() || own[1].sees_block());

      float own_scores[KEY_TILES][4] = {};
#pragma unroll 1
      for (u32 unit = 0; unit < l.units; unit += STAGE_UNITS) {
        u8* keys = stages + next;
        finish_stage<THREADS>(keys, l, unit);
        __syncthreads();
        next ^= STAGE_BYTES;
        bool is_last = unit + STAGE_UNITS >= l.units;
        start_stage<THREADS>(stages + next, a.tables, l, range, base, is_last ? value_part : key_part,
                             is_last ? slice_unit : unit + STAGE_UNITS);
        if (!multiplies) continue;
        add_scores(own_scores, queries + query_index * a.query_bytes + 16 * unit, query_index,
                   keys + share * 8 * KEY_TILES * STAGE_ROW_BYTES, min(l.units - unit, STAGE_UNITS));
      }

      u32 weights[4][4] = {};
      Blend blends[2] = {{1, 0}, {1, 0}};
      if constexpr (SHARES == 1) {
        if (multiplies) weigh_block(weights, blends, own_scores, own);
      } else {
        // The warps swap their scores in the stage that held the last keys.
        float4* swapped = (float4*)(stages + (next ^ STAGE_BYTES)) + 16 * first_query + lane;
        __syncthreads();
#pragma unroll
        for (u32 n = 0; n < KEY_TILES; n++) {
          const float* four = own_scores[n];
          swapped[32 * (share * KEY_TILES + n)] = make_float4(four[0], four[1], four[2], four[3]);
        }
        __syncthreads();
        if (multiplies) {
          float scores[8][4];
#pragma unroll
          for (u32 n = 0; n < 8; n++) {
            float4 four = swapped[32 * n];
            scores[n][0] = four.x, scores[n][1] = four.y, scores[n][2] = four.z, scores[n][3] = four.w;
          }
          weigh_block(weights, blends, scores, own);
        }
      }

#pragma unroll
      for (u32 h = 0; h < 2; h++) {
        // Late in a context, a greater score is rare.
        float fade = blends[h].fade;
        if (fade != 1) each_pair(sums, h, [=](float& first, float& second, int) { first *= fade, second *= fade; });
      }

      const KeyRange& same = a.ranges[anew(index)];
      bool is_ragged = max(base, range.first) < same.common_first || min(end, range.end) > same.common_end;
#pragma unroll
      for (u32 stage = 0; stage < STAGES; stage++) {
        u32 unit = slice_unit + stage * STAGE_UNITS;
        if (stage > 0 && unit >= value_units) break;
        u8* values = stages + next;
        finish_stage<THREADS>(values, l, unit);
        is_ragged ? isolate_non_finite<THREADS>(values, l.units - unit, own) : __syncthreads();
        next ^= STAGE_BYTES;
        bool is_last = stage + 1 == STAGES || unit + STAGE_UNITS >= value_units;
        if (!is_last || end < range.end) {
          start_stage<THREADS>(stages + next, a.tables, l, range, is_last ? end : base, is_last ? key_part : value_part,
                               is_last ? 0 : unit + STAGE_UNITS);
        }
        if (multiplies) add_values(sums[stage], weights, blends, own, values, share * VALUE_TILES, value_units - unit);
      }

#pragma unroll
      for (u32 h = 0; h < 2; h++) {
        bool leaves_partial = tile.is_split && own[h].sees_block();
        own[h].first -= BLOCK_POSITIONS, own[h].end -= BLOCK_POSITIONS;
        if (!leaves_partial) continue;
        float* partial = partial_of(r, r.rows[anew(own[h].row)], anew(own[h].head), base / BLOCK_POSITIONS);
        Softmax& softmax = own[h].softmax;
        if (share == 0 && lane % 4 == 0) ((float2*)partial)[blockIdx.z] = make_float2(softmax.greatest, softmax.total);
        softmax = {minus_infinity(), 0};
        each_pair(sums, h, [&](float& first, float& second, int dim) {
          if (dim < dims_left) *(float2*)(partial + PARTIAL_STATES + first_dim + dim) = make_float2(first, second);
          first = second = 0;
        });
      }
    }
  }

  // A tile with no positions has passed no barrier since it read the state.
  __syncthreads();
#pragma unroll
  for (u32 h = 0; h < 2; h++) {
    if (tile.is_split || !own[h].exists()) continue;
    QueryRow row = r.rows[anew(own[h].row)];
    u32 head = anew(own[h].head);
    float factor = leave_softmax(r, row, head, own[h].softmax, share == 0 && lane % 4 == 0);
    float* out = sums_of(r, row, head) + first_dim;
    each_pair(sums, h, [&](float& first, float& second, int dim) {
      if (dim < dims_left) out[dim] = first * factor;
      if (dim + 1 < dims_left) out[dim + 1] = second * factor;
    });
  }
}

// Named for the most dimensions of a value that they sum.
KERNEL __launch_bounds__(128, 2) attend_128(Attention a) { attend<1, 1>(a); }
KERNEL __launch_bounds__(256, 1) attend_512(Attention a) { attend<2, SLICE_DIMS / 128>(a); }
