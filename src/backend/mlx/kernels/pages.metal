// Fills slots of attention's pages, which ../attention/page.rs lays out.
//
// Attention gives an unseen slot no weight, but zero times NaN is NaN. So a head with any value out of range is stored
// as zeros, but for a NaN at the start of its key, which spoils just the rows that see it.

struct Filling {
  // An entry, or else a row of the keys and of the values.
  Address entry;
  uint row;
  Address slot;
};

struct Fillings {
  Address keys, values;
  uint fillings, kv_heads, head_dim, parts, entry_scales_start;
  // Of one head in a slot. Its scales begin at zero for f16.
  uint head_bytes, scales_start;
};

METAL_FUNC float value_to_store(const thread Launch& l, Fillings a, Filling own, const device uchar* entry, uint part, uint dim) {
  if (dim >= a.head_dim) return 0.0f;
  uint cols = a.kv_heads * a.head_dim, col = l.group.x * a.head_dim + dim;
  if (is_given(own.entry)) return entry_value(entry, a.entry_scales_start, part * cols + col);
  ulong at = ulong(own.row) * cols + col;
  return part == 0 ? floats_at(l, a.keys)[at] : floats_at(l, a.values)[at];
}

// A SIMD-group takes one head of one slot.
METAL_FUNC void fill_slots(const thread Launch& l, Fillings a) {
  Filling own = item<Filling>(l, a.fillings, l.group.y);
  const device uchar* entry = bytes_at(l, own.entry);
  device uchar* slot = bytes_at(l, own.slot);
  uint largest = 0;
  for (uint part = 0; part < a.parts; part++) {
    for (uint dim = l.lane; dim < a.head_dim; dim += 32) {
      largest = max(largest, as_type<uint>(value_to_store(l, a, own, entry, part, dim)) & 0x7fffffffu);
    }
  }
  // The least that would not be finite when it is read back.
  bool is_sound = simd_max(largest) < as_type<uint>(a.scales_start == 0 ? 65520.0f : 65473.0f);

  uint stored_dim = (a.head_dim + 3) / 4 * 4;
  for (uint part = 0; part < a.parts; part++) {
    device uchar* head = slot + ulong(part * a.kv_heads + l.group.x) * 32 * a.head_bytes;
    for (uint first = 0; first < stored_dim; first += 32) {
      uint dim = first + l.lane;
      float x = is_sound ? value_to_store(l, a, own, entry, part, dim) : part + dim == 0 ? as_type<float>(0x7fc00000u) : 0.0f;
      if (a.scales_start == 0) {
        if (dim < stored_dim) ((device half*)head)[dim] = half(x);
      } else {
        half scale = scale_of(x);
        if (dim < stored_dim) ((device char*)head)[dim] = code_of(x, scale);
        if (l.lane == 0) ((device half*)(head + a.scales_start))[first / 32] = scale;
      }
    }
  }
}
