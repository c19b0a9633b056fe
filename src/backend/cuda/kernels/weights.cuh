// Stored weights to f16, a run of 32 values at a time. Fetching and decoding are apart, so that a
// product can work while the next run is on its way. A whole launch takes one branch of each switch.

// Formats from Q4_0 on have blocks that are not aligned to 16 bytes.
enum Format : u32 {
  F32, F16, BF16, FP8, AFFINE_4, AFFINE_8, Q4_K, Q5_K,
  Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q6_K, IQ4_NL, IQ4_XS, AFFINE,
  // Only scales have these.
  E8M0, UE4M3,
  // A type that decoder.cuh reads.
  DECODED
};

// Rows of a matrix. Each part begins on 16 bytes, and 16 more may be read beyond its end.
struct Weights {
  const u8 *codes, *scales, *biases;
  Format format;
  u32 rows, cols, row_bytes;
  // Scales that lie apart: their format, how many a row has, and log2 of the columns and of the rows that
  // share one.
  Format factors;
  u32 row_factors, col_shift, row_shift;
  // The width of an affine code.
  u32 bits;
  // Rows before these that share their first row of scales.
  u32 skipped;
  // A decoder's unit, times the matrix's multiplier.
  float unit;
};

// A run as it is stored: its codes, more bits of them, and the words that hold its scales.
struct Run {
  u32 codes[10], more[10], head[4];

  // Bytes that precede the codes in `codes` and `more`. Formats that have any use less of `head`.
  __device__ __forceinline__ u32& lead() { return head[3]; }
};

DEVICE u32 load_u16(const u8* at) { return __ldg((const u16*)at); }
DEVICE u32 load_u32(const u8* at) { return __ldg((const u32*)at); }

template <int WORDS>
DEVICE void load_aligned(u32* words, const u8* at) {
#pragma unroll
  for (int i = 0; i < WORDS; i += 4) {
    uint4 four = __ldg((const uint4*)at + i / 4);
    words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
  }
}

// Loads the aligned words around an even address, and returns how many bytes too early they begin.
template <int WORDS>
DEVICE u32 load_around(u32* words, const u8* at) {
  u32 lead = (u32)(u64)at % 8;
#pragma unroll
  for (int i = 0; i < WORDS + 2; i += 2) {
    uint2 two = __ldg((const uint2*)(at - lead) + i / 2);
    words[i] = two.x, words[i + 1] = two.y;
  }
  return lead;
}

DEVICE void drop_lead(u32 (&words)[10], u32 lead) {
#pragma unroll
  for (int i = 0; i < 9; i++) words[i] = lead & 4 ? words[i + 1] : words[i];
#pragma unroll
  for (int i = 0; i < 8; i++) words[i] = __funnelshift_r(words[i], words[i + 1], 8 * lead);
}

DEVICE u32 load_float(const u8* values, Format format, u64 index) {
  return format == F32 ? load_u32(values + 4 * index) : load_u16(values + 2 * index);
}

DEVICE float float_value(u32 bits, Format format) {
  return format == F16 ? from_half(bits) : __uint_as_float(format == BF16 ? bits << 16 : bits);
}

DEVICE u32 scale_index(const Weights& w, u32 row, u32 col) {
  return ((w.skipped + row) >> w.row_shift) * w.row_factors + (col >> w.col_shift);
}

// An E8M0 becomes the bits of an f32, as float_value takes it. Its least, 2^-127, becomes zero.
DEVICE u32 load_scale(const Weights& w, u32 row, u32 col) {
  u32 index = scale_index(w, row, col);
  return w.factors == E8M0 ? (u32)__ldg(w.scales + index) << 23 : load_float(w.scales, w.factors, index);
}

// Two e4m3 values, each in the high byte of its half, as a pair that is FP8_GAP times too small.
DEVICE u32 fp8_pair(u32 bytes) { return (bytes & 0x80008000) | (bytes & 0x7f007f00) >> 1; }
constexpr float FP8_GAP = 256;

// Not for F32, nor for rows that are not whole runs: decoder.cuh reads those.
DEVICE void fetch(Run& r, const Weights& w, u32 row, u32 run) {
  const u8* start = w.codes + (u64)row * w.row_bytes;
  // K-quants have eight runs in a block.
  u32 block = run / 8, part = run % 8;
  const u8* b;
  switch (w.format) {
    case FP8:
      load_aligned<8>(r.codes, start + 32 * run);
      r.head[0] = load_scale(w, row, 32 * run);
      break;
    case AFFINE_4:
    case AFFINE_8:
    case AFFINE: {
      b = start + 4 * w.bits * run;
      if (w.format == AFFINE) {
        r.lead() = load_around<6>(r.codes, b);
      } else {
        load_aligned<4>(r.codes, b);
        if (w.format == AFFINE_8) load_aligned<4>(r.codes + 4, b + 16);
      }
      u32 group = row * w.row_factors + (32 * run >> w.col_shift);
      r.head[0] = load_float(w.scales, w.factors, group);
      r.head[1] = load_float(w.biases, w.factors, group);
      break;
    }
    case Q4_K:
      b = start + 144 * block;
      load_aligned<4>(r.head, b);
      load_aligned<8>(r.codes, b + 16 + part / 2 * 32);
      break;
    case Q5_K:
      b = start + 176 * block;
      load_aligned<4>(r.head, b);
      load_aligned<8>(r.more, b + 16);
      load_aligned<8>(r.codes, b + 48 + part / 2 * 32);
      break;
    case Q4_0:
    case IQ4_NL:
      b = start + 18 * run;
      r.head[0] = load_u16(b);
      r.lead() = load_around<4>(r.codes, b + 2);
      break;
    case Q4_1:
      b = start + 20 * run;
      r.head[0] = load_u32(b);
      r.lead() = load_around<4>(r.codes, b + 4);
      break;
    case Q5_0:
      b = start + 22 * run;
      r.head[0] = load_u16(b);
      r.lead() = load_around<5>(r.codes, b + 2);
      break;
    case Q5_1:
      b = start + 24 * run;
      r.head[0] = load_u32(b);
      r.lead() = load_around<5>(r.codes, b + 4);
      break;
    case Q8_0:
      b = start + 34 * run;
      r.head[0] = load_u16(b);
      r.lead() = load_around<8>(r.codes, b + 2);
      break;
    case Q2_K:
      b = start + 84 * block;
      r.head[0] = load_u32(b + 80), r.head[1] = load_u16(b + 2 * part);
      r.lead() = load_around<8>(r.codes, b + 16 + part / 4 * 32);
      break;
    case Q3_K:
      b = start + 110 * block;
      r.head[0] = load_u16(b + 108);
      r.head[1] = load_u16(b + 96 + part % 4 * 2), r.head[2] = load_u16(b + 104 + part % 2 * 2);
      load_around<8>(r.more, b);
      r.lead() = load_around<8>(r.codes, b + 32 + part / 4 * 32);
      break;
    case Q6_K:
      b = start + 210 * block;
      r.head[0] = load_u16(b + 208), r.head[1] = load_u16(b + 192 + 2 * part);
      load_around<8>(r.more, b + 128 + part / 4 * 32);
      r.lead() = load_around<8>(r.codes, b + part / 4 * 64 + part % 2 * 32);
      break;
    case IQ4_XS:
      b = start + 136 * block;
      r.head[0] = load_u32(b), r.head[1] = load_u32(b + 4);
      r.lead() = load_around<4>(r.codes, b + 8 + 16 * part);
      break;
    default:
      load_aligned<8>(r.codes, start + 64 * run);
      load_aligned<8>(r.more, start + 64 * run + 32);
  }
}

// What every quantised format unpacks to: scale * (code - zero) + offset, with a code in each byte, and a
// scale and an offset for each half of the run.
struct Unpacked {
  u32 codes[8], zero;
  float scale[2], offset[2];

  __device__ __forceinline__ void set(u32 zero_code, float both_scales, float both_offsets = 0) {
    zero = zero_code, scale[0] = scale[1] = both_scales, offset[0] = offset[1] = both_offsets;
  }
};

constexpr u32 EACH_BYTE = 0x01010101;

// The field of BITS bits that lies `shift` bits up in each byte.
template <int BITS>
DEVICE u32 fields(u32 word, u32 shift) {
  return word >> shift & ((1 << BITS) - 1) * EACH_BYTE;
}

// Sixteen low nibbles, then the sixteen high ones.
DEVICE void split_nibbles(u32 (&codes)[8], const u32* words) {
#pragma unroll
  for (int i = 0; i < 8; i++) codes[i] = fields<4>(words[i % 4], i / 4 * 4);
}

// A word of fifth bits, then the nibbles.
DEVICE void split_five_bits(u32 (&codes)[8], const u32* words) {
  split_nibbles(codes, words + 1);
#pragma unroll
  for (int i = 0; i < 8; i++) {
    // The product repeats the four bits at steps of seven, which puts each at bit 4 of its own byte.
    codes[i] |= (words[0] >> 4 * i & 15) * 0x02040810 & 16 * EACH_BYTE;
  }
}

// The IQ4 levels, plus 128, of the four lowest nibbles.
DEVICE u32 levels(u32 nibbles) {
  u32 lower = __byte_perm(0x3f2d1801, 0x766a5d4f, nibbles & 0x7777);
  u32 upper = __byte_perm(0xa6998d81, 0xf1d9c5b5, nibbles & 0x7777);
  return __byte_perm(lower, upper, 0x3210 | (nibbles & 0x8888) >> 1);
}

// Q4_K and Q5_K open with two f16 factors, then eight 6-bit scales and minimums in three words.
DEVICE void set_with_minimum(Unpacked& u, const u32 (&head)[4], u32 part) {
  u32 scales = head[1] >> part % 4 * 8, minimums = head[2] >> part % 4 * 8, rest = head[3] >> part % 4 * 8;
  u32 scale = part < 4 ? scales & 63 : (scales >> 2 & 48) | (rest & 15);
  u32 minimum = part < 4 ? minimums & 63 : (minimums >> 2 & 48) | (rest >> 4 & 15);
  float2 d = from_pair(head[0]);
  u.set(0, d.x * scale, -d.y * minimum);
}

// Codes of any width up to six bits, packed from the lowest bit up.
DEVICE void split_packed(u32 (&codes)[8], u32 (&words)[10], u32 bits) {
  u32 mask = (1 << bits) - 1;
#pragma unroll
  for (int i = 0; i < 8; i++) {
    u32 four = words[0];
    codes[i] = (four & mask) | (four >> bits & mask) << 8 | (four >> 2 * bits & mask) << 16 |
               (four >> 3 * bits & mask) << 24;
#pragma unroll
    for (int j = 0; j < 6; j++) words[j] = __funnelshift_r(words[j], words[j + 1], 4 * bits);
  }
}

DEVICE void unpack(Unpacked& u, Run& r, const Weights& w, u32 part) {
  if (w.format >= Q4_0) drop_lead(r.codes, r.lead());
  if (w.format == Q3_K || w.format == Q6_K) drop_lead(r.more, r.lead());
  float2 d = from_pair(r.head[0]);
  switch (w.format) {
    case Q4_0:
    case Q4_1:
      split_nibbles(u.codes, r.codes);
      u.set(w.format == Q4_0 ? 8 : 0, d.x, d.y);
      break;
    case Q5_0:
    case Q5_1:
      split_five_bits(u.codes, r.codes);
      u.set(w.format == Q5_0 ? 16 : 0, d.x, d.y);
      break;
    case Q8_0:
#pragma unroll
      for (int i = 0; i < 8; i++) u.codes[i] = r.codes[i] ^ 128 * EACH_BYTE;
      u.set(128, d.x);
      break;
    case Q2_K:
#pragma unroll
      for (int i = 0; i < 8; i++) u.codes[i] = fields<2>(r.codes[i], part % 4 * 2);
      u.zero = 0;
#pragma unroll
      for (int half = 0; half < 2; half++) {
        u.scale[half] = d.x * (r.head[1] >> 8 * half & 15);
        u.offset[half] = -d.y * (r.head[1] >> (8 * half + 4) & 15);
      }
      break;
    case Q3_K: {
#pragma unroll
      for (int i = 0; i < 8; i++) u.codes[i] = fields<2>(r.codes[i], part % 4 * 2) | fields<1>(r.more[i], part) << 2;
      int scales = fields<4>(r.head[1], part / 4 * 4) | fields<2>(r.head[2], part / 2 * 2) << 4;
      u.set(4, d.x * ((scales & 63) - 32));
      u.scale[1] = d.x * ((scales >> 8) - 32);
      break;
    }
    case Q4_K:
    case Q5_K:
#pragma unroll
      for (int i = 0; i < 8; i++) u.codes[i] = fields<4>(r.codes[i], part % 2 * 4);
      if (w.format == Q5_K) {
#pragma unroll
        for (int i = 0; i < 8; i++) u.codes[i] |= fields<1>(r.more[i], part) << 4;
      }
      set_with_minimum(u, r.head, part);
      break;
    case Q6_K:
#pragma unroll
      for (int i = 0; i < 8; i++) {
        u.codes[i] = fields<4>(r.codes[i], part / 2 % 2 * 4) | fields<2>(r.more[i], part % 4 * 2) << 4;
      }
      u.set(32, d.x * (signed char)r.head[1]);
      u.scale[1] = d.x * (signed char)(r.head[1] >> 8);
      break;
    case IQ4_NL:
    case IQ4_XS: {
#pragma unroll
      for (int i = 0; i < 4; i++) {
        u32 first = levels(r.codes[i]), second = levels(r.codes[i] >> 16);
        u.codes[i] = __byte_perm(first, second, 0x6420), u.codes[i + 4] = __byte_perm(first, second, 0x7531);
      }
      int scale = (r.head[1] >> 4 * part & 15) | (r.head[0] >> (16 + 2 * part) & 3) << 4;
      u.set(128, w.format == IQ4_XS ? d.x * (scale - 32) : d.x);
      break;
    }
    default:
      if (w.format == AFFINE_4) {
#pragma unroll
        for (int i = 0; i < 4; i++) {
          u32 even = fields<4>(r.codes[i], 0), odd = fields<4>(r.codes[i], 4);
          u.codes[2 * i] = __byte_perm(even, odd, 0x5140), u.codes[2 * i + 1] = __byte_perm(even, odd, 0x7362);
        }
      } else if (w.format == AFFINE_8) {
#pragma unroll
        for (int i = 0; i < 8; i++) u.codes[i] = r.codes[i];
      } else {
        split_packed(u.codes, r.codes, w.bits);
      }
      u.set(0, float_value(r.head[0], w.factors), float_value(r.head[1], w.factors));
  }
}

// The first or the last two bytes of a word, less `zero`. A byte under 0x64 is the f16 of 1024 plus it.
DEVICE u32 code_pair(u32 codes, bool last, u32 zero) {
  return pair_sub(__byte_perm(codes, 0x64, last ? 0x4342 : 0x4140), (0x6400 + zero) * 0x10001);
}

// The values of a run, in order. It uses up `r`.
DEVICE void decode(u32 (&pairs)[16], Run& r, const Weights& w, u32 run) {
  if (w.format <= BF16) {
#pragma unroll
    for (int i = 0; i < 16; i++) pairs[i] = i < 8 ? r.codes[i] : r.more[i - 8];
    if (w.format == BF16) {
#pragma unroll
      for (int i = 0; i < 16; i++) {
        pairs[i] = to_pair(__uint_as_float(pairs[i] << 16), __uint_as_float(pairs[i] & 0xffff0000));
      }
    }
  } else if (w.format == FP8) {
    float factor = FP8_GAP * float_value(r.head[0], w.factors);
    u32 scale = to_pair(factor, factor);
#pragma unroll
    for (int i = 0; i < 16; i++) {
      pairs[i] = pair_fma(fp8_pair(__byte_perm(r.codes[i / 2], 0, i % 2 ? 0x3424 : 0x1404)), scale, 0);
    }
  } else {
    Unpacked u;
    unpack(u, r, w, run % 8);
#pragma unroll
    for (int i = 0; i < 16; i++) {
      float scale = u.scale[i / 8], offset = u.offset[i / 8];
      pairs[i] = pair_fma(code_pair(u.codes[i / 2], i % 2, u.zero), to_pair(scale, scale), to_pair(offset, offset));
    }
  }
}

struct Expansion {
  Weights weights;
  u16* out;
  // A multiple of 32.
  u32 out_cols;
};

// Writes weights as f16. A thread takes a run.
KERNEL expand_runs(Expansion e) {
  u32 row_runs = e.out_cols / 32, index = blockIdx.x * blockDim.x + threadIdx.x;
  u32 row = index / row_runs, run = index % row_runs, pairs[16];
  if (row >= e.weights.rows) return;
  Run stored = {};
  fetch(stored, e.weights, row, run);
  decode(pairs, stored, e.weights, run);
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    ((uint4*)e.out)[4 * index + i / 4] = make_uint4(pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]);
  }
}

// One value of a float type or of FP8, in rows of any width.
DEVICE float stored_float(const Weights& w, u32 row, u32 col) {
  u64 index = (u64)row * w.cols + col;
  if (col >= w.cols) return 0;
  if (w.format != FP8) return float_value(load_float(w.codes, w.format, index), w.format);
  return from_half(fp8_pair(w.codes[index] << 8)) * (FP8_GAP * float_value(load_scale(w, row, col), w.factors));
}
