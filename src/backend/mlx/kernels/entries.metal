// Writes and pools entries.

struct EntryWrite {
  uint row;
  Address entry;
};

struct EntryWrites {
  // An entry is a row of the first, which is `first_cols` wide, and then a row of the second.
  Address first, second;
  uint writes, first_cols, width, scales_start;
};

// The grid has the entries in y, and a thread takes a value.
METAL_FUNC void write_entries(const thread Launch& l, EntryWrites a) {
  EntryWrite own = item<EntryWrite>(l, a.writes, l.group.y);
  device uchar* entry = bytes_at(l, own.entry);
  uint col = l.group.x * l.threads + l.index;
  float x = 0.0f;
  if (col < a.first_cols) {
    x = floats_at(l, a.first)[ulong(own.row) * a.first_cols + col];
  } else if (col < a.width) {
    x = floats_at(l, a.second)[ulong(own.row) * (a.width - a.first_cols) + col - a.first_cols];
  }
  if (a.scales_start == 0) {
    if (col < a.width) ((device half*)entry)[col] = half(x);
  } else if (col < a.scales_start) {
    half scale = scale_of(x);
    ((device char*)entry)[col] = code_of(x, scale);
    if (l.lane == 0) ((device half*)(entry + a.scales_start))[col / 32] = scale;
  }
}

struct Pool {
  // Its row of the output, and its inputs in the list of entries.
  uint row, first, count;
};

struct Pools {
  Address bias, out;
  uint pools, entries, width, input_width, tokens, is_gated;
};

// The grid has the pools in y, and a thread takes a channel. The first round finds the greatest gate.
METAL_FUNC void pool_entries(const thread Launch& l, Pools a) {
  Pool pool = item<Pool>(l, a.pools, l.group.y);
  uint col = l.group.x * l.threads + l.index;
  if (col >= a.width) return;
  float greatest = -INFINITY, total = 0.0f, sum = 0.0f;
  for (uint i = 0; i < 2 * pool.count; i++) {
    uint at = i % pool.count, channel = col + (at + a.tokens >= pool.count ? a.input_width - a.width : 0u);
    const device uchar* entry = bytes_at(l, item<Address>(l, a.entries, pool.first + at));
    float logit = a.is_gated != 0 ? entry_value(entry, 0, a.input_width + channel) : 0.0f;
    if (is_given(a.bias)) logit += floats_at(l, a.bias)[at % a.tokens * a.input_width + channel];
    if (i < pool.count) {
      greatest = fmax(greatest, logit);
    } else {
      float weight = precise::exp(logit - greatest);
      total += weight;
      sum = fma(weight, entry_value(entry, 0, channel), sum);
    }
  }
  floats_at(l, a.out)[ulong(pool.row) * a.width + col] = sum / total;
}
