// Brings keys and values from pages to shared memory, as f16.
//
// A *stage* holds 128 dimensions of one *block*: 64 positions, from a multiple of 64 on. Position p is always
// in row p % 64, wherever its slot is. A thread fills the same unit of every (THREADS / 16)th row.

constexpr u32 BLOCK_POSITIONS = 64, STAGE_UNITS = 16, STAGE_ROW_BYTES = 16 * STAGE_UNITS;
constexpr u32 STAGE_BYTES = BLOCK_POSITIONS * STAGE_ROW_BYTES;

// Positions that some rows of a tile find in the same slots.
struct KeyRange {
  u32 first_row, end_row;
  // What any of the rows sees, and what all of them see.
  u32 first, end, common_first, common_end;
  // From this position on, slots are looked up in the path.
  u32 committed;
  // Where its sequence's page 0 and its path's position 0 would be in the tables. They may wrap.
  u32 pages, path;
};

struct PageTables {
  const u64* pages;
  const u32* paths;
};

// Where a unit lies in its row of shared memory, so that the eight rows of a matrix load meet in no bank.
DEVICE u32 swizzled(u32 row, u32 unit) { return 16 * (unit ^ row % 8); }

DEVICE u32 stage_offset(u32 thread) {
  u32 row = thread / STAGE_UNITS;
  return row * STAGE_ROW_BYTES + swizzled(row, thread % STAGE_UNITS);
}

DEVICE u32 first_block(const KeyRange& range) { return range.first / BLOCK_POSITIONS * BLOCK_POSITIONS; }

// Codes land where their f16 will be, with the word that has their scale.
DEVICE void start_codes(u8* to, u64 codes, u64 scales) {
  start_small_copy((uint2*)to, (const uint2*)codes);
  start_small_copy((u32*)to + 2, (const u32*)scales);
}

// Starts to fill a stage with the block at `base`, from the part at byte `part` of the pages. What no row sees is
// never read: it becomes zeros, as do the units that pad a head to a multiple of four.
template <u32 THREADS>
DEVICE void start_stage_by_rows(u8* stage, const PageTables& tables, const PageLayout& l, const KeyRange& range,
                                u32 base, u32 part, u32 first_unit) {
  u32 thread = anew(threadIdx.x), unit = first_unit + thread % STAGE_UNITS;
#pragma unroll 1
  for (u32 i = 0; i < BLOCK_POSITIONS && unit / 4 * 4 < l.units; i += THREADS / STAGE_UNITS) {
    u32 position = base + thread / STAGE_UNITS + i;
    u8* to = stage + stage_offset(thread) + i * STAGE_ROW_BYTES;
    if (unit >= l.units || position < range.first || position >= range.end) {
      *(uint4*)to = make_uint4(0, 0, 0, 0);
      continue;
    }
    u32 slot = position < range.committed ? position : __ldg(tables.paths + (range.path + position));
    u64 start = __ldg(tables.pages + (range.pages + slot / PAGE_SLOTS)) + part;
    u64 numbers = start + number_offset(l, slot % PAGE_SLOTS, 8 * unit);
    l.number_bytes == 2 ? start_copy(to, (const void*)numbers)
                        : start_codes(to, numbers, start + scale_offset(l, slot % PAGE_SLOTS, unit / 8 * 64));
  }
}

// The same, with few instructions for the usual block, which is two whole pages.
template <u32 THREADS>
DEVICE void start_stage(u8* stage, const PageTables& tables, const PageLayout& l, const KeyRange& range, u32 base,
                        u32 part, u32 first_unit) {
  constexpr u32 STEP = THREADS / STAGE_UNITS;
  u32 thread = anew(threadIdx.x), row = thread / STAGE_UNITS, unit = first_unit + thread % STAGE_UNITS;
  if (unit >= l.units || base < range.first || base + BLOCK_POSITIONS > min(range.end, range.committed)) {
    return start_stage_by_rows<THREADS>(stage, tables, l, range, base, part, first_unit);
  }
  const u64* pages = tables.pages + (range.pages + base / PAGE_SLOTS);
  u64 first = __ldg(pages), second = __ldg(pages + 1);
  u32 numbers = part + number_offset(l, row, 8 * unit), step = number_offset(l, STEP, 0);
  stage += stage_offset(thread);
  if (l.number_bytes == 2) {
    first += numbers, second += numbers;
#pragma unroll
    for (u32 i = 0; i < PAGE_SLOTS; i += STEP, first += step, second += step) {
      start_copy(stage + i * STAGE_ROW_BYTES, (const void*)first);
      start_copy(stage + (i + PAGE_SLOTS) * STAGE_ROW_BYTES, (const void*)second);
    }
    return;
  }
#pragma unroll 1
  for (u32 i = 0; i < PAGE_SLOTS; i += STEP, numbers += step) {
    u32 scales = part + scale_offset(l, row + i, unit / 8 * 64);
    start_codes(stage + i * STAGE_ROW_BYTES, first + numbers, first + scales);
    start_codes(stage + (i + PAGE_SLOTS) * STAGE_ROW_BYTES, second + numbers, second + scales);
  }
}

// Waits for this thread's share of a stage, and decodes it. A barrier must follow.
template <u32 THREADS>
DEVICE void finish_stage(u8* stage, const PageLayout& l, u32 first_unit) {
  finish_copies();
  u32 thread = anew(threadIdx.x), unit = first_unit + thread % STAGE_UNITS;
  if (l.number_bytes == 2 || unit >= l.units) return;
#pragma unroll 2
  for (u32 i = 0; i < BLOCK_POSITIONS; i += THREADS / STAGE_UNITS) {
    uint4* at = (uint4*)(stage + stage_offset(thread) + i * STAGE_ROW_BYTES);
    uint4 coded = *at;
    u32 scale = __byte_perm(coded.z, 0, unit & 4 ? 0x3232 : 0x1010);
    auto pair = [=](u32 codes, bool last) { return pair_fma(code_pair(codes, last, 128), scale, 0); };
    *at = make_uint4(pair(coded.x, false), pair(coded.x, true), pair(coded.y, false), pair(coded.y, true));
  }
}

// Adding one to an exponent of all ones carries into the sign's place.
DEVICE bool has_non_finite(uint4 unit) {
  auto carry = [](u32 pair) { return (pair & 0x7c007c00) + 0x04000400; };
  return (carry(unit.x) | carry(unit.y) | carry(unit.z) | carry(unit.w)) & 0x80008000;
}

// Whether this thread's share of a stage has an infinity or a NaN. With `clears`, such units become zeros.
template <u32 THREADS>
DEVICE bool find_non_finite(u8* stage, u32 units, bool clears) {
  u32 thread = anew(threadIdx.x);
  bool found = false;
#pragma unroll 1
  for (u32 i = 0; thread % STAGE_UNITS < units && i < BLOCK_POSITIONS; i += THREADS / STAGE_UNITS) {
    uint4* at = (uint4*)(stage + stage_offset(thread) + i * STAGE_ROW_BYTES);
    if (!has_non_finite(*at)) continue;
    found = true;
    if (clears) *at = make_uint4(0, 0, 0, 0);
  }
  return found;
}

// Whether those rows of a stage that lie from `first` to `end` have one.
DEVICE bool rows_have_non_finite(const u8* stage, u32 units, int first, int end) {
  bool found = false;
#pragma unroll 1
  for (u32 i = 0; i < BLOCK_POSITIONS * STAGE_UNITS; i++) {
    u32 row = i / STAGE_UNITS, unit = i % STAGE_UNITS;
    if (unit >= units || (int)row < first || (int)row >= end) continue;
    found |= has_non_finite(*(const uint4*)(stage + row * STAGE_ROW_BYTES + swizzled(row, unit)));
  }
  return found;
}
