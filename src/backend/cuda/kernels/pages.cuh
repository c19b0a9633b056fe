// KV pages. Each KV head has a part for its keys and, unless it is latent, one for its values.
//
// A part holds each slot's numbers, padded to units of eight, and then any scales, padded to whole words.

constexpr u32 PAGE_SLOTS = 32;

struct PageLayout {
  u32 head_dim, units, parts, part_bytes;
  // Two for f16. One for a code plus 128, with an f16 scale for every 32.
  u32 number_bytes;
};

DEVICE u32 number_offset(const PageLayout& l, u32 slot, u32 dim) { return (8 * l.units * slot + dim) * l.number_bytes; }

DEVICE u32 scale_offset(const PageLayout& l, u32 slot, u32 dim) {
  return 8 * l.units * PAGE_SLOTS + 4 * ((l.units + 7) / 8) * slot + dim / 32 * 2;
}

struct Slot {
  u8* page;
  u32 slot;
  // For a write of entries, the row of activations that goes there.
  u32 row;
};

// An operation of rowwise.cuh, so that it shares the launch of the rotation before it. The sizes are the layout, but
// for its units. For each row, the table has the address of its page, or zero if it is not stored, and its slot.
DEVICE void store_slot(const RowOps& all, const RowOp& op, const float* keys, const float* values) {
  const PageLayout l = {op.sizes[0], (op.sizes[0] + 7) / 8, op.sizes[1], op.sizes[2], op.sizes[3]};
  u8* page = (u8*)(table_word(all, op, 3 * blockIdx.x) | (u64)table_word(all, op, 3 * blockIdx.x + 1) << 32);
  u32 slot = table_word(all, op, 3 * blockIdx.x + 2), groups = (l.units + 3) / 4, heads = op.cols / l.head_dim;
  // A warp takes the 32 dimensions that would share a scale.
#pragma unroll 1
  for (u32 index = threadIdx.x / 32; page && index < heads * l.parts * groups; index += blockDim.x / 32) {
    u32 part = index / groups, dim = index % groups * 32 + threadIdx.x % 32;
    float x = dim < l.head_dim ? (part % l.parts ? values : keys)[part / l.parts * l.head_dim + dim] : 0;
    u8 *start = page + part * l.part_bytes, *number = start + number_offset(l, slot, dim);
    if (l.number_bytes == 2) {
      if (dim < 8 * l.units) *(u16*)number = to_half(x);
      continue;
    }
    // As bits, so that a NaN is the largest.
    u16 scale = to_half(__uint_as_float(across_warp(__float_as_uint(x) & 0x7fffffff, Greatest())) / 127);
    if (dim < 8 * l.units) *number = 128 + (int)fminf(fmaxf(rintf(x / from_half(scale)), -127), 127);
    if (dim % 32 == 0) *(u16*)(start + scale_offset(l, slot, dim)) = scale;
  }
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
  u32 dim = own_column();
  if (dim >= 8 * l.units) return;
#pragma unroll 1
  for (u32 i = 0; i < m.count; i++) {
    Slot from = m.slots[2 * i], to = m.slots[2 * i + 1];
    const u8* source = from.page + blockIdx.x * l.part_bytes;
    u8* target = to.page + blockIdx.x * l.part_bytes;
    u32 old_number = number_offset(l, from.slot, dim), new_number = number_offset(l, to.slot, dim);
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
