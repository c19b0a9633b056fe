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
  const Slot* slots;
  // Of the pages, which hold f16.
  PageLayout layout;
  u32 scales_start;
};

// The grid is entries, by dimensions, by the parts of all heads.
KERNEL gather_entries(EntryGathers g) {
  const PageLayout& l = g.layout;
  u32 dim = own_column(), head = blockIdx.z / l.parts, part = blockIdx.z % l.parts, heads = gridDim.z / l.parts;
  if (dim >= 8 * l.units) return;
  const u8* entry = g.entries[blockIdx.x];
  u32 col = (part * heads + head) * l.head_dim + dim;
  u16 half = dim >= l.head_dim ? 0
             : g.scales_start  ? to_half((signed char)entry[col] * entry_half(entry + g.scales_start, col / 32))
                               : ((const u16*)entry)[col];
  Slot to = g.slots[blockIdx.x];
  *(u16*)(to.page + blockIdx.z * l.part_bytes + number_offset(l, part, to.slot, dim)) = half;
}

struct EntryScores {
  // `weights` is null, or has a value for each head of each row.
  const float *q, *weights;
  const u8* const* keys;
  float* out;
  u32 heads, dim, count, first_row;
};

// A thread scores one key for one row. It reads the key once for every eight heads.
KERNEL score_entries(EntryScores s) {
  constexpr u32 HEADS = 8;
  u32 index = own_column();
  if (index >= s.count) return;
  const u8* key = s.keys[index];
  u64 first_head = (u64)(s.first_row + blockIdx.x) * s.heads;
  float total = 0;
#pragma unroll 1
  for (u32 head = 0; head < s.heads; head += HEADS) {
    const float* q = s.q + (first_head + head) * s.dim;
    u32 last = min(HEADS, s.heads - head) - 1;
    float sums[HEADS] = {};
#pragma unroll 1
    for (u32 dim = 0; dim < s.dim; dim++) {
      float value = entry_half(key, dim);
#pragma unroll
      for (u32 i = 0; i < HEADS; i++) sums[i] = fmaf(q[min(i, last) * s.dim + dim], value, sums[i]);
    }
#pragma unroll
    for (u32 i = 0; i < HEADS; i++) {
      if (i <= last) total = fmaf(s.weights ? s.weights[first_head + head + i] : 1, fmaxf(sums[i], 0), total);
    }
  }
  s.out[(u64)blockIdx.x * s.count + index] = total;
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
  float greatest = __uint_as_float(0xff800000), total = 0, sum = 0;
  // The first round finds the greatest gate.
#pragma unroll 1
  for (u32 step = 0; step < 2 * pool.count; step++) {
    u32 at = step % pool.count, channel = col + (at + p.tokens >= pool.count ? p.input_width - p.width : 0);
    const u8* entry = p.entries[pool.first + at];
    float gate = p.is_gated ? entry_half(entry, p.input_width + channel) : 0;
    if (p.bias) gate += p.bias[at % p.tokens * p.input_width + channel];
    if (step < pool.count) {
      greatest = fmaxf(greatest, gate);
    } else {
      float weight = expf(gate - greatest);
      total += weight, sum = fmaf(weight, entry_half(entry, channel), sum);
    }
  }
  p.out[(u64)pool.row * p.width + col] = sum / total;
}
