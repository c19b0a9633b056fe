// Operations on each row alone.

struct Sums {
  float of_simdgroup[8];
};

// Every thread gets the same sum.
METAL_FUNC float across_group(const thread Launch& l, threadgroup Sums& sums, float own) {
  float sum = simd_sum(own);
  if (l.lane == 0) sums.of_simdgroup[l.simdgroup] = sum;
  share();
  float total = 0.0f;
  for (uint i = 0; i < l.threads / 32; i++) total += sums.of_simdgroup[i];
  return total;
}

struct Norm {
  Address x, weight, out;
  uint cols;
  float eps;
};

// A threadgroup takes a whole row. Its size decides the order of the sum, so it follows from `cols` alone.
METAL_FUNC void rms_norm(const thread Launch& l, Norm a, threadgroup Sums& sums) {
  const device float* x = floats_at(l, a.x) + ulong(l.group.y) * a.cols;
  const device float* weight = floats_at(l, a.weight);
  device float* out = floats_at(l, a.out) + ulong(l.group.y) * a.cols;
  float squares = 0.0f;
  for (uint col = l.index; col < a.cols; col += l.threads) squares = fma(x[col], x[col], squares);
  float factor = 1.0f / precise::sqrt(across_group(l, sums, squares) / float(a.cols) + a.eps);
  for (uint col = l.index; col < a.cols; col += l.threads) out[col] = x[col] * factor * weight[col];
}

struct Centering {
  Address x;
  uint cols;
};

// The grid is that of `rms_norm`.
METAL_FUNC void center(const thread Launch& l, Centering a, threadgroup Sums& sums) {
  device float* x = floats_at(l, a.x) + ulong(l.group.y) * a.cols;
  float sum = 0.0f;
  for (uint col = l.index; col < a.cols; col += l.threads) sum += x[col];
  float mean = across_group(l, sums, sum) / float(a.cols);
  for (uint col = l.index; col < a.cols; col += l.threads) x[col] -= mean;
}

struct Rotation {
  Address x, angles;
  uint heads, head_dim, pairs;
  // From one pair to the next, and between the two of a pair.
  uint pair_stride, partner;
};

// The columns are the pairs of all heads.
METAL_FUNC void rope(const thread Launch& l, Rotation a) {
  const device float* angles = floats_at(l, a.angles) + ulong(l.group.y) * 2 * a.pairs;
  device float* row = floats_at(l, a.x) + ulong(l.group.y) * a.heads * a.head_dim;
  EACH_COLUMN(col, l, a.heads * a.pairs) {
    uint pair = col % a.pairs;
    device float* x = row + col / a.pairs * a.head_dim + pair * a.pair_stride;
    float cosine = angles[pair], sine = angles[a.pairs + pair], first = x[0], second = x[a.partner];
    x[0] = fma(first, cosine, -second * sine);
    x[a.partner] = fma(first, sine, second * cosine);
  }
}

enum Activation { IDENTITY, SILU, GELU_TANH, SIGMOID, SITU, CLAMPED_SWIGLU, CLAMPED_SILU, SOFT_CAP };

struct Gating {
  // No `up` stands for ones, and a stride of zero repeats its one row.
  Address x, up;
  uint cols, up_stride, activation;
  // The activation's own numbers.
  float first, second;
};

// These comparisons leave a NaN as it is.
METAL_FUNC float at_most(float x, float limit) { return x > limit ? limit : x; }
METAL_FUNC float within(float x, float limit) { return x < -limit ? -limit : at_most(x, limit); }
METAL_FUNC float soft_cap(float x, float cap) { return cap * precise::tanh(x / cap); }

METAL_FUNC float gated(Gating a, float x, float up) {
  switch (a.activation) {
    case SILU:
      return times_sigmoid(x, x) * up;
    case GELU_TANH:
      return times_sigmoid(x, x * (a.first + a.second * x * x)) * up;
    case SIGMOID:
      return times_sigmoid(1.0f, x) * up;
    case SITU:
      return times_sigmoid(soft_cap(x, a.first), x) * (a.second != 0.0f ? soft_cap(up, a.second) : up);
    case CLAMPED_SWIGLU:
      return times_sigmoid(at_most(x, a.first), a.second * at_most(x, a.first)) * (within(up, a.first) + 1.0f);
    case CLAMPED_SILU:
      return times_sigmoid(at_most(x, a.first), at_most(x, a.first)) * within(up, a.first);
    case SOFT_CAP:
      return soft_cap(x, a.first) * up;
    default:
      return x * up;
  }
}

METAL_FUNC void gate(const thread Launch& l, Gating a) {
  device float* x = floats_at(l, a.x) + ulong(l.group.y) * a.cols;
  EACH_COLUMN(col, l, a.cols) {
    float up = is_given(a.up) ? floats_at(l, a.up)[ulong(l.group.y) * a.up_stride + col] : 1.0f;
    x[col] = gated(a, x[col], up);
  }
}

struct Addition {
  Address x, y;
  // A stride of zero repeats one row of `y`.
  uint cols, y_stride;
};

METAL_FUNC void add_rows(const thread Launch& l, Addition a) {
  device float* x = floats_at(l, a.x) + ulong(l.group.y) * a.cols;
  const device float* y = floats_at(l, a.y) + ulong(l.group.y) * a.y_stride;
  EACH_COLUMN(col, l, a.cols) x[col] += y[col];
}

// A row of `y`, and its factor.
struct Term {
  uint row;
  float weight;
};

// A row of `x`, and its terms in the list.
struct Target {
  uint row, first, end;
};

struct Terms {
  Address x, y;
  uint cols, targets, terms;
};

METAL_FUNC void add_terms(const thread Launch& l, Terms a) {
  Target target = item<Target>(l, a.targets, l.group.y);
  device float* x = floats_at(l, a.x) + ulong(target.row) * a.cols;
  const device float* y = floats_at(l, a.y);
  EACH_COLUMN(col, l, a.cols) {
    float sum = x[col];
    for (uint i = target.first; i < target.end; i++) {
      Term term = item<Term>(l, a.terms, i);
      sum += term.weight * y[ulong(term.row) * a.cols + col];
    }
    x[col] = sum;
  }
}
