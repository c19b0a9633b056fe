// Entries, as ../../entries.rs lays them out. `scales_start` is zero for f16.

DEVICE float entry_half(const u8* entry, u32 index) { return from_half(((const u16*)entry)[index]); }

struct EntryWrites {
  // An entry is a row of the first, which is `first_cols` wide, and then a row of the second.
  const float* parts[2];
  // Each `page` is where the entry itself begins.
  const Slot* slots;
  u32 first_cols, width, scales_start;
};

// The grid is entries, by values.
KERNEL write_entries(EntryWrites w) {
  Slot to = w.slots[blockIdx.x];
  u32 col = own_column();
  float x = col < w.first_cols ? w.parts[0][(u64)to.row * w.first_cols + col]
            : col < w.width    ? w.parts[1][(u64)to.row * (w.width - w.first_cols) + col - w.first_cols]
                               : 0;
  // As bits, so that a NaN is the largest.
  float largest = __uint_as_float(across_warp(__float_as_uint(x) & 0x7fffffff, Greatest()));
  if (!w.scales_start) {
    if (col < w.width) ((u16*)to.page)[col] = to_half(x);
  } else if (col < w.scales_start) {
    u16 scale = to_half(largest / 127);
    to.page[col] = from_half(scale) > 0 ? (int)fminf(fmaxf(rintf(x / from_half(scale)), -127), 127) : 0;
    if (col % 32 == 0) ((u16*)(to.page + w.scales_start))[col / 32] = scale;
  }
}

struct EntryCopies {
  // For each copy, where from and where to.
  u32* const* entries;
  u32 count, words;
};

// A thread copies one word of every entry, in order.
KERNEL copy_entries(EntryCopies c) {
  u32 word = own_column();
#pragma unroll 1
  for (u32 i = 0; word < c.words && i < c.count; i++) c.entries[2 * i + 1][word] = c.entries[2 * i][word];
}

struct EntryGathers {
  const u8* const* entries;
  // Where each entry's slot begins in the first part of its page, which holds f16.
  u8* const* slots;
  PageLayout layout;
  u32 count, heads, scales_start;
};

// Eight values of an entry from `col` on, of which `len` are wanted, as f16.
DEVICE uint4 entry_unit(const u8* entry, u32 scales_start, u32 col, u32 len) {
  if (!scales_start && len >= 8 && (u64)(entry + 2 * col) % 16 == 0) return __ldg((const uint4*)(entry + 2 * col));
  if (scales_start && len >= 8 && col % 8 == 0) {
    u32 scale = load_u16(entry + scales_start + col / 32 * 2) * 0x10001;
    u32 first = load_u32(entry + col) ^ 0x80808080, second = load_u32(entry + col + 4) ^ 0x80808080;
    auto pair = [=](u32 codes, bool last) { return pair_fma(code_pair(codes, last, 128), scale, 0); };
    return make_uint4(pair(first, false), pair(first, true), pair(second, false), pair(second, true));
  }
  auto half = [=](u32 i) -> u32 {
    if (i >= len) return 0;
    if (!scales_start) return ((const u16*)entry)[col + i];
    return to_half((signed char)entry[col + i] * entry_half(entry + scales_start, (col + i) / 32));
  };
  auto pair = [=](u32 i) { return half(i) | half(i + 1) << 16; };
  return make_uint4(pair(0), pair(2), pair(4), pair(6));
}

// A warp takes an entry, and a lane a unit at a time.
KERNEL gather_entries(EntryGathers g) {
  const PageLayout& l = g.layout;
  u32 index = (blockIdx.x * blockDim.x + threadIdx.x) / 32;
  if (index >= g.count) return;
  const u8* entry = g.entries[index];
  u8* slot = g.slots[index];
#pragma unroll 1
  for (u32 i = threadIdx.x % 32; i < l.parts * g.heads * l.units; i += 32) {
    // An entry has the keys of all heads first, and a page has each head's keys and values together.
    u32 vector = i / l.units, dim = i % l.units * 8, part = vector < g.heads ? 0 : 1, head = vector - part * g.heads;
    *(uint4*)(slot + (head * l.parts + part) * l.part_bytes + 2 * dim) =
        entry_unit(entry, g.scales_start, vector * l.head_dim + dim, l.head_dim - dim);
  }
}

struct EntryScores {
  // `weights` is null, or has a value for each head of each row.
  const float *q, *weights;
  const u16* const* keys;
  float* out;
  u32 heads, dim, count, first_row, rows;
  // As `add_dots` needs it.
  u32 is_aligned;
};

// A warp scores DOT_ROWS keys for one row, 16 heads at a time, and a block's warps have the same keys.
KERNEL __launch_bounds__(128) score_entries(EntryScores s) {
  u32 lane = threadIdx.x % 32, first_key = blockIdx.x * DOT_ROWS, row = own_column() / 32;
  if (row >= s.rows) return;
  u64 first_head = (u64)(s.first_row + row) * s.heads;
  const u16* keys[8];
#pragma unroll
  for (u32 n = 0; n < 8; n++) keys[n] = s.keys[min(first_key + 8 * n + lane / 4, s.count - 1)];
  float totals[16] = {};
#pragma unroll 1
  for (u32 first = 0; first < s.heads; first += 16) {
    const float* q[2];
    float sums[8][4] = {};
#pragma unroll
    for (u32 h = 0; h < 2; h++) q[h] = s.q + (first_head + min(first + 8 * h + lane / 4, s.heads - 1)) * s.dim;
    s.is_aligned ? add_dots<true>(sums, q, keys, s.dim) : add_dots<false>(sums, q, keys, s.dim);
#pragma unroll
    for (u32 h = 0; h < 2; h++) {
      u32 head = first + 8 * h + lane / 4;
      if (head >= s.heads) continue;
      float weight = s.weights ? s.weights[first_head + head] : 1;
#pragma unroll
      for (u32 i = 0; i < 16; i++) totals[i] = fmaf(weight, fmaxf(sums[i / 2][2 * h + i % 2], 0), totals[i]);
    }
  }
  // Lanes have summed different heads. Each keeps two neighbouring keys of the total.
  float kept[2] = {};
#pragma unroll
  for (u32 i = 0; i < 16; i++) {
    float total = across_lanes<4, 16>(totals[i], Sum());
    if (i / 2 == lane / 4) kept[i % 2] = total;
  }
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    u32 key = first_key + 2 * lane + i;
    if (key < s.count) s.out[(u64)row * s.count + key] = kept[i];
  }
}

struct EntryPool {
  // Its row of the output, and its inputs among the entries.
  u32 row, first, count;
};

struct EntryPools {
  const u8* const* entries;
  const EntryPool* pools;
  // Null, or a row for each token of a pool.
  const float* bias;
  float* out;
  u32 width, input_width, tokens, is_gated;
};

// The grid is pools, by channels.
KERNEL pool_entries(EntryPools p) {
  EntryPool pool = p.pools[blockIdx.x];
  u32 col = own_column();
  if (col >= p.width) return;
  // The loads of so many inputs are in flight at once. Beyond the last, it is loaded again.
  constexpr u32 AHEAD = 8;
  // The least finite float, so that a first gate of minus infinity has no weight.
  Softmax softmax = {__uint_as_float(0xff7fffff), 0};
  float sum = 0;
#pragma unroll 1
  for (u32 first = 0; first < pool.count; first += AHEAD) {
    float gates[AHEAD], values[AHEAD];
#pragma unroll
    for (u32 i = 0; i < AHEAD; i++) {
      u32 at = min(first + i, pool.count - 1);
      u32 channel = col + (at + p.tokens >= pool.count ? p.input_width - p.width : 0);
      const u8* entry = p.entries[pool.first + at];
      values[i] = entry_half(entry, channel);
      gates[i] = p.is_gated ? entry_half(entry, p.input_width + channel) : 0;
      gates[i] += p.bias ? p.bias[at % p.tokens * p.input_width + channel] : 0;
    }
#pragma unroll
    for (u32 i = 0; i < AHEAD; i++) {
      if (first + i >= pool.count) break;
      Blend blend = join(softmax, {gates[i] * LOG2_E, 1});
      sum = fmaf(values[i], blend.weight, sum * blend.fade);
    }
  }
  p.out[(u64)pool.row * p.width + col] = sum / softmax.total;
}
