// Operations on each row alone. A launch runs several in turn, with a block for each row.

// In kernels whose grid has a row in x, and its columns in y.
DEVICE u32 own_column() { return blockIdx.y * blockDim.x + threadIdx.x; }

enum Operation : u32 { NORM, CENTER, ROPE, GATE, ADD, PREPARE, COPY, GATHER, SCATTER_ADD, WRITE_WORDS, STORE };

// Each operation's function says what it makes of these.
struct RowOp {
  const float *x, *y;
  float* out;
  Operation operation;
  u32 rows, cols, sizes[4], first_word;
  float numbers[2];
};

struct RowOps {
  RowOp ops[12];
  u32 count;
  // Small tables, which need no copy of their own here.
  u32 words[256];
};

// A sum has a part for each 128 columns, up to 32 parts, so its order depends on its width alone.
DEVICE u32 parts_of(u32 cols) { return min((cols + 127) / 128, 32u); }

template <bool SQUARES>
DEVICE float sum_part(const float* x, u32 cols, u32 part) {
  float sum = 0;
  for (u32 col = 32 * part + threadIdx.x % 32; col < cols; col += 32 * parts_of(cols)) {
    sum = SQUARES ? fmaf(x[col], x[col], sum) : sum + x[col];
  }
  return across_warp(sum, Sum());
}

template <bool SQUARES>
DEVICE float sum_by_block(const float* x, u32 cols) {
  float* parts = (float*)shared_memory();
  for (u32 part = threadIdx.x / 32; part < parts_of(cols); part += blockDim.x / 32) {
    float sum = sum_part<SQUARES>(x, cols, part);
    if (threadIdx.x % 32 == 0) parts[part] = sum;
  }
  __syncthreads();
  float sum = parts[0];
#pragma unroll 1
  for (u32 part = 1; part < parts_of(cols); part++) sum += parts[part];
  return sum;
}

// `y` has the weights of a head, which is sizes[0] wide. Where there are several, a warp takes each.
DEVICE void rms_norm(const RowOp& op, const float* x, float* out) {
  u32 width = op.sizes[0];
  if (width == op.cols) {
    float factor = 1 / sqrtf(sum_by_block<true>(x, width) / width + op.numbers[0]);
    for (u32 col = threadIdx.x; col < width; col += blockDim.x) out[col] = x[col] * factor * op.y[col];
    return;
  }
  for (u32 head = threadIdx.x / 32 * width; head < op.cols; head += blockDim.x / 32 * width) {
    float squares = 0;
#pragma unroll 1
    for (u32 part = 0; part < parts_of(width); part++) squares += sum_part<true>(x + head, width, part);
    float factor = 1 / sqrtf(squares / width + op.numbers[0]);
    for (u32 col = threadIdx.x % 32; col < width; col += 32) out[head + col] = x[head + col] * factor * op.y[col];
  }
}

DEVICE void center(const RowOp& op, float* x) {
  float mean = sum_by_block<false>(x, op.cols) / op.cols;
  for (u32 col = threadIdx.x; col < op.cols; col += blockDim.x) x[col] -= mean;
}

// `y` has the cosines and then the sines. Only the first `dims` of each head rotate.
DEVICE void rope(const RowOp& op, float* row) {
  u32 head_dim = op.sizes[0], dims = op.sizes[1], pair_stride = op.sizes[2], partner = op.sizes[3];
  u32 pairs = dims / 2;
  const float* angles = op.y + (u64)blockIdx.x * dims;
  for (u32 index = threadIdx.x; index < op.cols / head_dim * pairs; index += blockDim.x) {
    u32 pair = index % pairs;
    float* x = row + index / pairs * head_dim + pair * pair_stride;
    float cosine = angles[pair], sine = angles[pairs + pair], a = x[0], b = x[partner];
    x[0] = fmaf(a, cosine, -b * sine);
    x[partner] = fmaf(a, sine, b * cosine);
  }
}

enum Activation : u32 { IDENTITY, SILU, GELU_TANH, SIGMOID, CLAMPED_SWIGLU, SOFT_CAP, CLAMPED_SILU, SITU };

// `x` times the sigmoid of `logit`.
DEVICE float times_sigmoid(float x, float logit) { return x / (1 + expf(-logit)); }

// The comparisons are written so that a NaN stays one.
DEVICE float gated(float x, float up, u32 activation, float limit, float sharpness) {
  if (activation == SILU) {
    x = times_sigmoid(x, x);
  } else if (activation == GELU_TANH) {
    x = times_sigmoid(x, x * (1.5957691f + 0.071354816f * x * x));
  } else if (activation == SIGMOID) {
    x = times_sigmoid(1, x);
  } else if (activation == SITU) {
    // Here `sharpness` is the cap on `up`, or zero for none.
    x = times_sigmoid(limit * tanhf(x / limit), x);
    if (sharpness != 0) up = sharpness * tanhf(up / sharpness);
  } else if (activation == CLAMPED_SWIGLU) {
    x = x > limit ? limit : x;
    x = times_sigmoid(x, sharpness * x);
    up = (up > limit ? limit : up < -limit ? -limit : up) + 1;
  } else if (activation == CLAMPED_SILU) {
    x = x > limit ? limit : x;
    x = times_sigmoid(x, x);
    up = up > limit ? limit : up < -limit ? -limit : up;
  } else if (activation == SOFT_CAP) {
    x = limit * tanhf(x / limit);
  }
  return x * up;
}

// Here and in `add`, sizes[0] is the stride of `y`, and zero repeats one row. A null `y` stands for ones.
DEVICE void gate(const RowOp& op, float* x) {
#pragma unroll 1
  for (u32 col = threadIdx.x; col < op.cols; col += blockDim.x) {
    float up = op.y ? op.y[(u64)blockIdx.x * op.sizes[0] + col] : 1;
    x[col] = gated(x[col], up, op.sizes[1], op.numbers[0], op.numbers[1]);
  }
}

DEVICE void add(const RowOp& op, float* x) {
  for (u32 col = threadIdx.x; col < op.cols; col += blockDim.x) x[col] += op.y[(u64)blockIdx.x * op.sizes[0] + col];
}

// Scales a row by the power of two that brings its largest value just under 2^15, and rounds it to f16, with
// zeros up to sizes[0] columns. `out` has the powers that restore the rows, and the rows from byte sizes[1] on.
DEVICE void prepare(const RowOp& op, const float* x) {
  float largest = 0;
  for (u32 col = threadIdx.x; col < op.cols; col += blockDim.x) largest = fmaxf(largest, fabsf(x[col]));
  u32 exponent = min(max(__float_as_uint(across_block(largest, Greatest())) >> 23, 15u), 254u);
  float factor = __uint_as_float((2 * 127 + 14 - exponent) << 23);
  u16* values = (u16*)((u8*)op.out + op.sizes[1]) + (u64)blockIdx.x * op.sizes[0];
  for (u32 col = threadIdx.x; col < op.sizes[0]; col += blockDim.x) {
    values[col] = to_half(col < op.cols ? x[col] * factor : 0);
  }
  if (threadIdx.x == 0) op.out[blockIdx.x] = __uint_as_float((exponent - 14) << 23);
}

// Copies `len` values of each head. The sizes are that, and the strides of the heads in `x` and in `out`.
DEVICE void copy_heads(const RowOp& op) {
  u32 len = op.sizes[0], heads = op.cols / len;
  for (u32 index = threadIdx.x; index < op.cols; index += blockDim.x) {
    u64 head = (u64)blockIdx.x * heads + index / len;
    op.out[head * op.sizes[2] + index % len] = op.x[head * op.sizes[1] + index % len];
  }
}

// An operation's table is at `y`, or else among the launch's own words from `first_word` on.
DEVICE u32 table_word(const RowOps& all, const RowOp& op, u32 index) {
  if (op.y) return __ldg((const u32*)op.y + index);
  return all.words[op.first_word + index];
}

DEVICE void gather(const RowOps& all, const RowOp& op, float* out) {
  const float* x = op.x + (u64)table_word(all, op, blockIdx.x) * op.cols;
  for (u32 col = threadIdx.x; col < op.cols; col += blockDim.x) out[col] = x[col];
}

// For each block the table has a row of `out`, and where the terms for it begin and end. A term is a row of
// `x` and its weight.
DEVICE void scatter_add(const RowOps& all, const RowOp& op) {
  float* out = op.out + (u64)table_word(all, op, 3 * blockIdx.x) * op.cols;
  u32 begin = table_word(all, op, 3 * blockIdx.x + 1), end = table_word(all, op, 3 * blockIdx.x + 2);
  for (u32 col = threadIdx.x; col < op.cols; col += blockDim.x) {
    float sum = out[col];
#pragma unroll 2
    for (u32 term = begin; term < end; term += 2) {
      sum += __uint_as_float(table_word(all, op, term + 1)) * op.x[(u64)table_word(all, op, term) * op.cols + col];
    }
    out[col] = sum;
  }
}

// In pages.cuh.
DEVICE void store_slot(const RowOps& all, const RowOp& op, const float* keys, const float* values);

// The host sees to it that no block touches what another writes.
KERNEL __launch_bounds__(1024, 1) row_ops(RowOps all) {
#pragma unroll 1
  for (u32 index = 0; index < all.count; index++) {
    const RowOp& op = all.ops[index];
    if (blockIdx.x >= op.rows) continue;
    if (index > 0) __syncthreads();
    const float* x = op.x + (u64)blockIdx.x * op.cols;
    float* out = op.out + (u64)blockIdx.x * op.cols;
    switch (op.operation) {
      case NORM: rms_norm(op, x, out); break;
      case CENTER: center(op, out); break;
      case ROPE: rope(op, out); break;
      case GATE: gate(op, out); break;
      case ADD: add(op, out); break;
      case PREPARE: prepare(op, x); break;
      case COPY: copy_heads(op); break;
      case GATHER: gather(all, op, out); break;
      case SCATTER_ADD: scatter_add(all, op); break;
      case STORE: store_slot(all, op, x, out); break;
      case WRITE_WORDS:
        for (u32 i = threadIdx.x; i < op.cols; i += blockDim.x) ((u32*)out)[i] = all.words[op.first_word + i];
    }
  }
}

struct Words {
  const u32* from;
  u32* to;
  u32 count;
};

// Fetches from host memory without the copy engine, where a few bytes would queue behind whole bands.
KERNEL copy_words(Words w) {
  u32 index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < w.count) w.to[index] = w.from[index];
}
