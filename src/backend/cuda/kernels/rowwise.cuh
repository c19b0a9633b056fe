// Operations on each row alone. The grid has a row in x, and its columns in y.

DEVICE u32 own_column() { return blockIdx.y * blockDim.x + threadIdx.x; }

struct Norm {
  const float *x, *weight;
  float* out;
  u32 cols;
  float eps;
};

// A block takes a whole row. Its size must depend on `cols` alone, since it decides the order of the sum.
KERNEL rms_norm(Norm n) {
  u64 start = (u64)blockIdx.x * n.cols;
  float squares = 0;
  for (u32 col = threadIdx.x; col < n.cols; col += blockDim.x) {
    squares = fmaf(n.x[start + col], n.x[start + col], squares);
  }
  float factor = 1 / sqrtf(across_block(squares, Sum()) / n.cols + n.eps);
  for (u32 col = threadIdx.x; col < n.cols; col += blockDim.x) {
    n.out[start + col] = n.x[start + col] * factor * n.weight[col];
  }
}

struct Rotation {
  float* x;
  const float* angles;
  // Only the first `dims` of each head rotate.
  u32 cols, head_dim, dims;
  // From one pair to the next, and between the two of a pair.
  u32 pair_stride, partner;
};

// A thread takes a pair.
KERNEL rope(Rotation r) {
  u32 pairs = r.dims / 2, head = own_column() / pairs, pair = own_column() % pairs;
  if (head >= r.cols / r.head_dim) return;
  const float* angles = r.angles + (u64)blockIdx.x * r.dims;
  float* x = r.x + (u64)blockIdx.x * r.cols + head * r.head_dim + pair * r.pair_stride;
  float cosine = angles[pair], sine = angles[pairs + pair], a = x[0], b = x[r.partner];
  x[0] = fmaf(a, cosine, -b * sine);
  x[r.partner] = fmaf(a, sine, b * cosine);
}

struct Update {
  float* x;
  const float* y;
  // A stride of zero repeats one row of `y`.
  u32 cols, y_stride;
};

enum Activation : u32 { IDENTITY, SILU, GELU_TANH, SIGMOID, CLAMPED_SWIGLU, SOFT_CAP, CLAMPED_SILU, SITU };

struct Gating {
  // A null `y` stands for ones.
  Update rows;
  Activation activation;
  float limit, sharpness;
};

// `x` times the sigmoid of `logit`.
DEVICE float times_sigmoid(float x, float logit) { return x / (1 + expf(-logit)); }

// The comparisons are written so that a NaN stays one.
KERNEL gate(Gating g) {
  const Update& u = g.rows;
  if (own_column() >= u.cols) return;
  float& out = u.x[(u64)blockIdx.x * u.cols + own_column()];
  float x = out, up = u.y ? u.y[(u64)blockIdx.x * u.y_stride + own_column()] : 1;
  if (g.activation == SILU) {
    x = times_sigmoid(x, x);
  } else if (g.activation == GELU_TANH) {
    x = times_sigmoid(x, x * (1.5957691f + 0.071354816f * x * x));
  } else if (g.activation == SIGMOID) {
    x = times_sigmoid(1, x);
  } else if (g.activation == SITU) {
    // Here `sharpness` is the cap on `up`, or zero for none.
    x = times_sigmoid(g.limit * tanhf(x / g.limit), x);
    if (g.sharpness != 0) up = g.sharpness * tanhf(up / g.sharpness);
  } else if (g.activation == CLAMPED_SWIGLU) {
    x = x > g.limit ? g.limit : x;
    x = times_sigmoid(x, g.sharpness * x);
    up = (up > g.limit ? g.limit : up < -g.limit ? -g.limit : up) + 1;
  } else if (g.activation == CLAMPED_SILU) {
    x = x > g.limit ? g.limit : x;
    x = times_sigmoid(x, x);
    up = up > g.limit ? g.limit : up < -g.limit ? -g.limit : up;
  } else if (g.activation == SOFT_CAP) {
    x = g.limit * tanhf(x / g.limit);
  }
  out = x * up;
}

KERNEL add(Update u) {
  if (own_column() >= u.cols) return;
  u.x[(u64)blockIdx.x * u.cols + own_column()] += u.y[(u64)blockIdx.x * u.y_stride + own_column()];
}

struct Pick {
  u32 row;
  float weight;
};

// Rows of `all`, one for each row of `picked`.
struct Picking {
  float *all, *picked;
  const Pick* picks;
  u32 cols;
};

KERNEL gather(Picking p) {
  if (own_column() >= p.cols) return;
  p.picked[(u64)blockIdx.x * p.cols + own_column()] = p.all[(u64)p.picks[blockIdx.x].row * p.cols + own_column()];
}

KERNEL scatter_add(Picking p) {
  if (own_column() >= p.cols) return;
  Pick pick = p.picks[blockIdx.x];
  p.all[(u64)pick.row * p.cols + own_column()] += pick.weight * p.picked[(u64)blockIdx.x * p.cols + own_column()];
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

// Subtracts the mean. A block takes a whole row, as in `rms_norm`.
KERNEL center(Update u) {
  float *x = u.x + (u64)blockIdx.x * u.cols, sum = 0;
#pragma unroll 1
  for (u32 col = threadIdx.x; col < u.cols; col += blockDim.x) sum += x[col];
  float mean = across_block(sum, Sum()) / u.cols;
#pragma unroll 1
  for (u32 col = threadIdx.x; col < u.cols; col += blockDim.x) x[col] -= mean;
}
