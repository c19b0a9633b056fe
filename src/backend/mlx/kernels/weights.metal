// Stored weights to f32 in registers, a run of 16 at a time, with the values that ../../blocks gives them.
//
// FORMAT chooses the type, and FACTORS that of any scales that lie apart. Rows, blocks and those scales all begin at
// multiples of ALIGNMENT. ../decoder.rs writes the constants of a type that has a decoder.

#define F32 1
#define F16 2
#define BF16 3
#define E8M0 4
#define UE4M3 5
#define FP8 6
#define AFFINE 7
#define DECODED 8
#define Q4_0 9
#define Q4_1 10
#define Q5_0 11
#define Q5_1 12
#define Q8_0 13
#define Q2_K 14
#define Q3_K 15
#define Q4_K 16
#define Q5_K 17
#define Q6_K 18
#define IQ4_NL 19
#define IQ4_XS 20

struct Weights {
  Address codes, scales, biases, tables;
  uint cols, row_bytes;
  // How many scales a row has apart, log2 of the rows and of the columns that share one, and the rows before the
  // band that share its first.
  uint row_factors, row_shift, col_shift, skipped;
  // A decoder's unit, times the matrix's multiplier.
  float unit;
};

struct Band {
  const device uchar* codes;
  const device uchar* scales;
  const device uchar* biases;
  const device uchar* tables;
  Weights sizes;
};

METAL_FUNC Band band_of(const thread Launch& l, Weights w) {
  Band band = {bytes_at(l, w.codes), bytes_at(l, w.scales), bytes_at(l, w.biases), bytes_at(l, w.tables), w};
  return band;
}

struct Run {
  float4 fours[4];
};

METAL_FUNC uint load_2_bytes(const device uchar* at) {
  if (ALIGNMENT >= 2) return uint(*(const device ushort*)at);
  return uint(at[0]) | uint(at[1]) << 8;
}

METAL_FUNC uint load_unaligned(const device uchar* at) { return as_type<uint>(uchar4(*(const device packed_uchar4*)at)); }

METAL_FUNC uint load_4_bytes(const device uchar* at) {
  if (ALIGNMENT == 4) return *(const device uint*)at;
  if (ALIGNMENT == 2) return load_2_bytes(at) | load_2_bytes(at + 2) << 16;
  return load_unaligned(at);
}

METAL_FUNC uint4 load_16_bytes(const device uchar* at) {
  if (ALIGNMENT == 4) return uint4(*(const device packed_uint4*)at);
  if (ALIGNMENT == 1) return uint4(load_unaligned(at), load_unaligned(at + 4), load_unaligned(at + 8), load_unaligned(at + 12));
  uint2 first = as_type<uint2>(ushort4(*(const device packed_ushort4*)at));
  uint2 second = as_type<uint2>(ushort4(*(const device packed_ushort4*)(at + 8)));
  return uint4(first.x, first.y, second.x, second.y);
}

METAL_FUNC float from_half(uint bits) { return float(as_type<half>(ushort(bits))); }
METAL_FUNC float load_half(const device uchar* at) { return from_half(load_2_bytes(at)); }

// An e4m3 has the bits of an f16 that is 256 times smaller.
METAL_FUNC float from_e4m3(uint code) { return 256.0f * from_half((code & 0x80u) << 8 | (code & 0x7fu) << 7); }

METAL_FUNC float load_float(const device uchar* values, uint format, uint index) {
  if (format == F32) return as_type<float>(load_4_bytes(values + 4 * index));
  if (format == F16) return load_half(values + 2 * index);
  if (format == BF16) return as_type<float>(load_2_bytes(values + 2 * index) << 16);
  uint code = uint(values[index]);
  if (format == E8M0) return as_type<float>(max(code << 23, 1u << 22));
  return code == 0x7fu ? 0.0f : from_e4m3(code & 0x7fu);
}

METAL_FUNC float load_factor(const device uchar* factors, Weights w, uint row, uint col) {
  return load_float(factors, FACTORS, ((w.skipped + row) >> w.row_shift) * w.row_factors + (col >> w.col_shift));
}

// The field of so many bits that lies `shift` bits up in each byte.
METAL_FUNC uint4 fields(uint4 words, uint shift, uint bits) {
  return (words >> uint4(shift)) & uint4(((1u << bits) - 1u) * 0x01010101u);
}

METAL_FUNC uint4 joined(uint4 high, uint4 low, uint low_bits) { return (high << uint4(low_bits)) | low; }

// Four bits, each to the lowest bit of a byte.
METAL_FUNC uint spread(uint bits) { return (bits & 15u) * 0x00204081u & 0x01010101u; }

// A code in each byte.
METAL_FUNC Run from_codes(uint4 codes, float scale, float offset) {
  Run run;
  UNROLL for (uint i = 0; i < 4; i++) run.fours[i] = fma(float4(as_type<uchar4>(uint(codes[i]))), float4(scale), float4(offset));
  return run;
}

// A signed level in each byte.
METAL_FUNC Run from_levels(uint4 levels, float scale) {
  Run run;
  UNROLL for (uint i = 0; i < 4; i++) run.fours[i] = float4(as_type<char4>(uint(levels[i]))) * scale;
  return run;
}

// The tables open with the two levels that each byte of two codes stands for. This takes the first and third byte.
METAL_FUNC uint look_up_pairs(const device uchar* tables, uint pairs) {
  const device ushort* levels = (const device ushort*)tables;
  return uint(levels[pairs & 255u]) | uint(levels[pairs >> 16 & 255u]) << 16;
}

METAL_FUNC uint look_up(const device uchar* tables, uint codes) { return look_up_pairs(tables, codes | codes >> 4); }

#if FORMAT == DECODED
// A field spans at most two bytes.
METAL_FUNC uint bits_at(const device uchar* block, uint start, uint width, bool may_span) {
  uint bits = uint(block[start / 8]);
  if (may_span) bits |= uint(block[(start + width - 1) / 8]) << 8;
  return bits >> start % 8 & ((1u << width) - 1u);
}

// The levels of a block's columns from `4 * four` on.
METAL_FUNC uint decoded_levels(const device uchar* tables, const device uchar* block, uint four) {
#if INDEX_COLS == 1 && PACKS_NEIGHBOURS
  const device uchar* pairs = block + FOUR_START(four) / 8;
  return look_up_pairs(tables, uint(pairs[0]) | uint(pairs[1]) << 16);
#elif INDEX_COLS == 1
  uint start = FOUR_START(four);
  return look_up(tables, load_unaligned(block + start / 8) >> start % 8 & 0x0f0f0f0fu);
#else
  uint index = 4 * four / INDEX_COLS;
  uint entry = READ_INDEX(block, index) * (INDEX_COLS / 4) + four % (INDEX_COLS / 4);
  if (SIGN_WIDTH == 0) return ((const device uint*)(tables + CODEBOOK))[entry];
  uint eight = four / 2, signs = READ_SIGNS(block, eight);
  if (SIGN_WIDTH == 7) signs |= (popcount(signs) & 1u) << 7;
  // Four levels as they are, and as a sign changes them.
  uint2 levels = ((const device uint2*)(tables + CODEBOOK))[entry];
  uint mask = spread(signs >> four % 2 * 4) * 255u;
  return (levels.x & ~mask) | (levels.y & mask);
#endif
}
#endif

// The run from `col` on, which is a multiple of 16 and leaves room for it. `row` counts from the band's first.
METAL_FUNC Run decode_whole(Band band, uint row, uint col) {
  const device uchar* b = band.codes + ulong(row) * band.sizes.row_bytes + col / BLOCK_VALUES * BLOCK_BYTES;
  // Which 16 of the block's values these are, which 32, and which half of those.
  uint group = col % BLOCK_VALUES / 16, part = group / 2, upper = group % 2;
#if FORMAT == F32
  Run run;
  UNROLL for (uint i = 0; i < 4; i++) run.fours[i] = as_type<float4>(load_16_bytes(b + 16 * i));
  return run;
#elif FORMAT == F16 || FORMAT == BF16
  Run run;
  UNROLL for (uint i = 0; i < 4; i++) {
    uint4 words = load_16_bytes(b + i / 2 * 16);
    uint first = words[i % 2 * 2], second = words[i % 2 * 2 + 1];
    uint4 widened = uint4(first << 16, first & 0xffff0000u, second << 16, second & 0xffff0000u);
    run.fours[i] = FORMAT == F16 ? float4(as_type<half4>(uint2(first, second))) : as_type<float4>(widened);
  }
  return run;
#elif FORMAT == FP8
  Run run;
  uint4 words = load_16_bytes(b);
  float scale = 256.0f * load_factor(band.scales, band.sizes, row, col);
  UNROLL for (uint i = 0; i < 4; i++) {
    uint odd = words[i], even = odd << 8;
    half2 evens = as_type<half2>((even & 0x80008000u) | (even & 0x7f007f00u) >> 1);
    half2 odds = as_type<half2>((odd & 0x80008000u) | (odd & 0x7f007f00u) >> 1);
    run.fours[i] = float4(float(evens.x), float(odds.x), float(evens.y), float(odds.y)) * scale;
  }
  return run;
#elif FORMAT == AFFINE
  b += 2 * BITS * group;
  float scale = load_factor(band.scales, band.sizes, row, col), bias = load_factor(band.biases, band.sizes, row, col);
  if (BITS == 8) return from_codes(load_16_bytes(b), scale, bias);
  Run run;
  if (BITS == 4) {
    UNROLL for (uint i = 0; i < 2; i++) {
      uint word = load_4_bytes(b + 4 * i);
      float4 evens = float4(as_type<uchar4>(word & 0x0f0f0f0fu)), odds = float4(as_type<uchar4>(word >> 4 & 0x0f0f0f0fu));
      run.fours[2 * i] = float4(evens.x, odds.x, evens.y, odds.y);
      run.fours[2 * i + 1] = float4(evens.z, odds.z, evens.w, odds.w);
    }
  } else {
    uint words[BITS + 1];
    UNROLL for (uint i = 0; i <= BITS; i++) words[i] = i < BITS ? load_2_bytes(b + 2 * i) : 0u;
    UNROLL for (uint i = 0; i < 16; i++) {
      uint at = i * BITS / 16;
      run.fours[i / 4][i % 4] = float((words[at] | words[at + 1] << 16) >> i * BITS % 16 & ((1u << BITS) - 1u));
    }
  }
  UNROLL for (uint i = 0; i < 4; i++) run.fours[i] = fma(run.fours[i], float4(scale), float4(bias));
  return run;
#elif FORMAT == DECODED
  float scale = band.sizes.unit;
  if (HAS_BLOCK_SCALE) scale *= from_half(READ_BLOCK_SCALE(b, 0u));
  uint scaled = 16 * group / GROUP_COLS;
  if (HAS_GROUPS) scale *= ((const device float*)(band.tables + GROUP_SCALES))[READ_GROUP(b, scaled)];
  if (FACTORS != 0) scale *= load_factor(band.scales, band.sizes, row, col);
  uint4 levels = uint4(0u);
  UNROLL for (uint i = 0; i < 4; i++) levels[i] = decoded_levels(band.tables, b, 4 * group + i);
  return from_levels(levels, scale);
#elif FORMAT == Q4_0
  return from_codes(fields(load_16_bytes(b + 2), 4 * upper, 4), load_half(b), -8.0f * load_half(b));
#elif FORMAT == Q4_1
  return from_codes(fields(load_16_bytes(b + 4), 4 * upper, 4), load_half(b), load_half(b + 2));
#elif FORMAT == Q5_0 || FORMAT == Q5_1
  uint bits = load_2_bytes(b + BLOCK_BYTES - 20 + 2 * upper);
  uint4 fifths = uint4(spread(bits), spread(bits >> 4), spread(bits >> 8), spread(bits >> 12));
  uint4 codes = joined(fifths, fields(load_16_bytes(b + BLOCK_BYTES - 16), 4 * upper, 4), 4);
  return from_codes(codes, load_half(b), FORMAT == Q5_0 ? -16.0f * load_half(b) : load_half(b + 2));
#elif FORMAT == Q8_0
  return from_levels(load_16_bytes(b + 2 + 16 * upper), load_half(b));
#elif FORMAT == Q2_K
  uint4 codes = fields(load_16_bytes(b + 16 + part / 4 * 32 + 16 * upper), part % 4 * 2, 2);
  uint both = uint(b[group]);
  return from_codes(codes, load_half(b + 80) * float(both & 15u), -load_half(b + 82) * float(both >> 4));
#elif FORMAT == Q3_K
  uint4 low = fields(load_16_bytes(b + 32 + part / 4 * 32 + 16 * upper), part % 4 * 2, 2);
  uint bits = (uint(b[96 + group % 8]) >> group / 8 * 4 & 15u) | (uint(b[104 + group % 4]) >> group / 4 * 2 & 3u) << 4;
  float scale = load_half(b + 108) * (float(bits) - 32.0f);
  return from_codes(joined(fields(load_16_bytes(b + 16 * upper), part, 1), low, 2), scale, -4.0f * scale);
#elif FORMAT == Q4_K || FORMAT == Q5_K
  uint4 codes = fields(load_16_bytes(b + BLOCK_BYTES - 128 + part / 2 * 32 + 16 * upper), part % 2 * 4, 4);
  if (FORMAT == Q5_K) codes = joined(fields(load_16_bytes(b + 16 + 16 * upper), part, 1), codes, 4);
  // Two f16 factors, and then eight scales and minimums of six bits.
  uint4 head = load_16_bytes(b);
  uint scales = head.y >> part % 4 * 8, minimums = head.z >> part % 4 * 8, rest = head.w >> part % 4 * 8;
  uint scale = part < 4 ? scales & 63u : (scales >> 2 & 48u) | (rest & 15u);
  uint minimum = part < 4 ? minimums & 63u : (minimums >> 2 & 48u) | (rest >> 4 & 15u);
  return from_codes(codes, from_half(head.x) * float(scale), -from_half(head.x >> 16) * float(minimum));
#elif FORMAT == Q6_K
  uint4 low = fields(load_16_bytes(b + part / 4 * 64 + group % 4 * 16), part / 2 % 2 * 4, 4);
  uint4 high = fields(load_16_bytes(b + 128 + part / 4 * 32 + 16 * upper), part % 4 * 2, 2);
  float scale = load_half(b + 208) * float(((const device char*)b)[192 + group]);
  return from_codes(joined(high, low, 4), scale, -32.0f * scale);
#elif FORMAT == IQ4_NL || FORMAT == IQ4_XS
  uint4 codes = fields(load_16_bytes(b + (FORMAT == IQ4_NL ? 2 : 8) + 16 * part), 4 * upper, 4);
  UNROLL for (uint i = 0; i < 4; i++) codes[i] = look_up(band.tables, codes[i]);
  if (FORMAT == IQ4_NL) return from_levels(codes, load_half(b));
  uint bits = (load_4_bytes(b + 4) >> 4 * part & 15u) | (load_2_bytes(b + 2) >> 2 * part & 3u) << 4;
  return from_levels(codes, load_half(b) * (float(bits) - 32.0f));
#endif
}

// The same for any multiple of 16, with zeros beyond the row's end.
METAL_FUNC Run decode(Band band, uint row, uint col) {
  if (col + 16 <= band.sizes.cols) return decode_whole(band, row, col);
  Run run;
  UNROLL for (uint i = 0; i < 4; i++) run.fours[i] = float4(0.0f);
#if BLOCK_VALUES == 1
  const device uchar* values = band.codes + ulong(row) * band.sizes.row_bytes;
  UNROLL for (uint i = 0; i < 15; i++) {
    if (col + i < band.sizes.cols) {
      run.fours[i / 4][i % 4] = FORMAT == FP8 ? from_e4m3(uint(values[col + i])) * load_factor(band.scales, band.sizes, row, col)
                                              : load_float(values, FORMAT, col + i);
    }
  }
#endif
  return run;
}
