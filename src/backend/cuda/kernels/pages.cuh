// KV pages. Each KV head has a part for its keys and, unless it is latent, one for its values.
//
// A part holds units of eight numbers, and then any scales. In the keys' part a unit of one slot lies
// beside the same unit of the next, since a warp scores 32 slots at once. Values lie a slot at a time.

constexpr u32 PAGE_SLOTS = 32;

struct PageLayout {
  u32 head_dim, units, parts, part_bytes;
  // Two for f16. One for a code plus 128, with an f16 scale for every 32.
  u32 number_bytes;
};

DEVICE u32 unit_stride(const PageLayout& l, u32 part) { return 8 * l.number_bytes * (part ? 1 : PAGE_SLOTS); }

DEVICE u32 number_offset(const PageLayout& l, u32 part, u32 slot, u32 dim) {
  return (slot * (part ? 8 * l.units : 8) + dim % 8) * l.number_bytes + dim / 8 * unit_stride(l, part);
}

DEVICE u32 scale_offset(const PageLayout& l, u32 slot, u32 dim) {
  return 8 * l.units * PAGE_SLOTS * l.number_bytes + 2 * (dim / 32 * PAGE_SLOTS + slot);
}

struct Slot {
  u8* page;
  u32 slot;
  // For a store, the row of activations that goes there.
  u32 row;
};

struct Store {
  const float *keys, *values;
  const Slot* slots;
  PageLayout layout;
};

// The grid is slots, by dimensions, by the parts of all heads.
KERNEL store(Store s) {
  const PageLayout& l = s.layout;
  Slot to = s.slots[blockIdx.x];
  u32 dim = own_column(), head = blockIdx.z / l.parts, part = blockIdx.z % l.parts, heads = gridDim.z / l.parts;
  float x = dim < l.head_dim ? (part ? s.values : s.keys)[((u64)to.row * heads + head) * l.head_dim + dim] : 0;
  // As bits, so that a NaN is the largest.
  float largest = __uint_as_float(across_warp(__float_as_uint(x) & 0x7fffffff, Greatest()));
  if (dim >= 8 * l.units) return;
  u8* start = to.page + blockIdx.z * l.part_bytes;
  u8* number = start + number_offset(l, part, to.slot, dim);
  if (l.number_bytes == 2) {
    *(u16*)number = to_half(x);
    return;
  }
  u16 scale = to_half(largest / 127);
  *number = 128 + (int)fminf(fmaxf(rintf(x / from_half(scale)), -127), 127);
  if (dim % 32 == 0) *(u16*)(start + scale_offset(l, to.slot, dim)) = scale;
}

struct Moves {
  // For each move, where from and where to.
  const Slot* slots;
  PageLayout layout;
  u32 count;
};

// A thread moves one dimension of one part, through all of the moves in order.
KERNEL move_slots(Moves m) {
  const PageLayout& l = m.layout;
  u32 dim = own_column(), part = blockIdx.x % l.parts;
  if (dim >= 8 * l.units) return;
#pragma unroll 1
  for (u32 i = 0; i < m.count; i++) {
    Slot from = m.slots[2 * i], to = m.slots[2 * i + 1];
    const u8* source = from.page + blockIdx.x * l.part_bytes;
    u8* target = to.page + blockIdx.x * l.part_bytes;
    u32 old_number = number_offset(l, part, from.slot, dim), new_number = number_offset(l, part, to.slot, dim);
    if (l.number_bytes == 2) {
      *(u16*)(target + new_number) = *(const u16*)(source + old_number);
      continue;
    }
    target[new_number] = source[old_number];
    if (dim % 32 == 0) {
      *(u16*)(target + scale_offset(l, to.slot, dim)) = *(const u16*)(source + scale_offset(l, from.slot, dim));
    }
  }
}
