// Weights that threads cannot load as whole runs, to f16: F32, rows of odd widths, and any type that has a
// decoder. src/formats/weight_type/decoder.rs says what a decoder means.

// The bit at which each number begins is at `starts` in the decoder's tables. A field that is absent has no width.
struct Field {
  u32 width, starts;
};

struct Decoder {
  // Every array of the decoder. It opens with the 16 levels, as floats.
  const u32* tables;
  u32 block_values, block_bytes, index_cols, group_cols;
  // Places in `tables`.
  u32 codebook, group_scales, ue4m3;
  Field index[3], block_scale[4], signs, group;
};

DEVICE u32 read_field(const Decoder& d, Field field, const u8* block, u32 index) {
  if (field.width == 0) return 0;
  u32 start = __ldg(d.tables + field.starts + index), bits = __ldg(block + start / 8);
  if (start % 8 + field.width > 8) bits |= (u32)__ldg(block + start / 8 + 1) << 8;
  return bits >> start % 8 & (1 << field.width) - 1;
}

// Joins the parts of a number, of which the first has the lowest bits.
template <int PARTS>
DEVICE u32 read_fields(const Decoder& d, const Field (&parts)[PARTS], const u8* block, u32 index) {
  u32 number = 0;
#pragma unroll
  for (int i = PARTS - 1; i >= 0; i--) number = number << parts[i].width | read_field(d, parts[i], block, index);
  return number;
}

DEVICE float table_float(const Decoder& d, u32 place) { return __uint_as_float(__ldg(d.tables + place)); }

// Where a word of codes has one of its eight columns.
DEVICE u32 code_shift(u32 column) { return column % 4 * 8 + column / 4 * 4; }

DEVICE void decode_eight(float (&values)[8], const Weights& w, const Decoder& d, u32 row, u32 col) {
  const u8* block = w.codes + (u64)row * w.row_bytes + col / d.block_values * d.block_bytes;
  u32 within = col % d.block_values;

  float scale = w.unit;
  if (d.block_scale[0].width) scale *= from_half(read_fields(d, d.block_scale, block, 0));
  if (d.group.width) scale *= table_float(d, d.group_scales + read_field(d, d.group, block, within / d.group_cols));
  if (w.row_factors && w.factors == UE4M3) {
    scale *= table_float(d, d.ue4m3 + __ldg(w.scales + scale_index(w, row, col)));
  } else if (w.row_factors) {
    scale *= float_value(load_scale(w, row, col), w.factors);
  }

  u32 codes = 0;
#pragma unroll 1
  for (u32 i = 0; i < 8; i += d.index_cols) {
    u32 index = read_fields(d, d.index, block, (within + i) / d.index_cols);
    codes |= (d.index_cols == 1 ? index : __ldg(d.tables + d.codebook + index)) << code_shift(i);
  }
  u32 signs = read_field(d, d.signs, block, within / 8), parity = 0;
#pragma unroll
  for (u32 i = 0; i < 8; i++) {
    u32 sign = i == 7 && d.signs.width == 7 ? parity : signs >> i & 1;
    parity ^= sign;
    values[i] = scale * table_float(d, (codes >> code_shift(i) & 15) | sign << 3);
  }
}

// The eight values from `col` on, as pairs. Those beyond the row's end are zeros.
DEVICE uint4 eight_weights(const Weights& w, const Decoder& d, u32 row, u32 col) {
  float values[8] = {};
  if (w.format != DECODED) {
#pragma unroll
    for (u32 i = 0; i < 8; i++) values[i] = stored_float(w, row, col + i);
  } else if (col < w.cols) {
    decode_eight(values, w, d, row, col);
  }
  return make_uint4(to_pair(values[0], values[1]), to_pair(values[2], values[3]), to_pair(values[4], values[5]),
                    to_pair(values[6], values[7]));
}

struct Decoding {
  Expansion expansion;
  Decoder decoder;
};

// Writes such weights out. A thread takes eight values.
KERNEL expand_any(Decoding d) {
  const Expansion& e = d.expansion;
  u32 own = blockIdx.x * blockDim.x + threadIdx.x, row = own / (e.out_cols / 8);
  if (row < e.weights.rows) ((uint4*)e.out)[own] = eight_weights(e.weights, d.decoder, row, own % (e.out_cols / 8) * 8);
}
