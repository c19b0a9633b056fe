// The operations of hyper-connections, as ../../streams.rs and ../../stream_weights.rs define them.

#define MOST_STREAMS 8

struct Balancing {
  Address x, scales, biases;
  uint streams, iterations;
  float eps;
};

// Lane `8 * r + c` holds entries (r, c) and (r + 4, c) of the matrix. Beyond its size they stay zero.
METAL_FUNC float2 along_row(float2 own, bool is_greatest) {
  UNROLL for (uint distance = 1; distance < 8; distance *= 2) {
    float2 other = simd_shuffle_xor(own, ushort(distance));
    own = is_greatest ? float2(fmax(own.x, other.x), fmax(own.y, other.y)) : own + other;
  }
  return own;
}

METAL_FUNC float along_column(float2 own) {
  float sum = own.x + own.y;
  sum += simd_shuffle_xor(sum, ushort(8));
  return sum + simd_shuffle_xor(sum, ushort(16));
}

// A SIMD-group takes a row.
METAL_FUNC void sinkhorn(const thread Launch& l, Balancing a) {
  uint n = a.streams;
  device float* x = floats_at(l, a.x) + ulong(l.group.y) * (2 + n) * n;
  const device float* scales = floats_at(l, a.scales);
  const device float* biases = floats_at(l, a.biases);
  if (l.lane < 2 * n) {
    float weight = times_sigmoid(1.0f, x[l.lane] * scales[l.lane / n] + biases[l.lane]);
    x[l.lane] = l.lane < n ? weight + a.eps : 2.0f * weight;
  }

  bool is_real[2];
  uint at[2];
  float2 own = float2(-INFINITY);
  UNROLL for (uint i = 0; i < 2; i++) {
    uint row = l.lane / 8 + 4 * i, column = l.lane % 8;
    is_real[i] = row < n && column < n;
    at[i] = (2 + row) * n + column;
    if (is_real[i]) own[i] = x[at[i]] * scales[2] + biases[at[i]];
  }
  float2 greatest = along_row(own, true);
  UNROLL for (uint i = 0; i < 2; i++) own[i] = is_real[i] ? precise::exp(own[i] - greatest[i]) : 0.0f;
  for (uint iteration = 0; iteration < max(a.iterations, 1u); iteration++) {
    float2 sums = along_row(own, false);
    UNROLL for (uint i = 0; i < 2; i++) {
      if (is_real[i]) own[i] = iteration == 0 ? own[i] / sums[i] + a.eps : own[i] / (sums[i] + a.eps);
    }
    float sum = along_column(own);
    UNROLL for (uint i = 0; i < 2; i++) {
      if (is_real[i] && iteration < a.iterations) own[i] = own[i] / (sum + a.eps);
    }
  }
  UNROLL for (uint i = 0; i < 2; i++) {
    if (is_real[i]) x[at[i]] = own[i];
  }
}

// A row of `y` has `cols` values, and a row of `x` so many for each stream.
struct Streams {
  Address x, y, weights;
  uint cols, streams, weight_cols, gates, mixing;
};

// No weights give the mean.
METAL_FUNC void sum_streams(const thread Launch& l, Streams a) {
  const device float* x = floats_at(l, a.x) + ulong(l.group.y) * a.streams * a.cols;
  device float* y = floats_at(l, a.y) + ulong(l.group.y) * a.cols;
  EACH_COLUMN(col, l, a.cols) {
    float sum = 0.0f;
    for (uint i = 0; i < a.streams; i++) {
      float weight = 1.0f / float(a.streams);
      if (is_given(a.weights)) weight = floats_at(l, a.weights)[ulong(l.group.y) * a.weight_cols + i];
      sum += weight * x[i * a.cols + col];
    }
    y[col] = sum;
  }
}

METAL_FUNC void add_to_streams(const thread Launch& l, Streams a) {
  device float* x = floats_at(l, a.x) + ulong(l.group.y) * a.streams * a.cols;
  const device float* y = floats_at(l, a.y) + ulong(l.group.y) * a.cols;
  const device float* weights = floats_at(l, a.weights) + ulong(l.group.y) * a.weight_cols;
  EACH_COLUMN(col, l, a.cols) {
    float old[MOST_STREAMS];
    UNROLL for (uint from = 0; from < MOST_STREAMS; from++) old[from] = from < a.streams ? x[from * a.cols + col] : 0.0f;
    for (uint to = 0; to < a.streams; to++) {
      float sum = 0.0f;
      UNROLL for (uint from = 0; from < MOST_STREAMS; from++) {
        if (a.mixing == NONE) {
          sum = from == to ? old[from] : sum;
        } else if (from < a.streams) {
          sum = fma(weights[a.mixing + from * a.streams + to], old[from], sum);
        }
      }
      x[to * a.cols + col] = fma(weights[a.gates + to], y[col], sum);
    }
  }
}

struct Weighing {
  Address x, out;
  uint streams, width, is_softmax;
  float least_sum;
};

// A threadgroup takes a row, and a SIMD-group sums a stream. The sums wait in `out`, for the first SIMD-group.
METAL_FUNC void weigh_streams(const thread Launch& l, Weighing a) {
  device float* out = floats_at(l, a.out) + ulong(l.group.y) * a.streams;
  for (uint stream = l.simdgroup; stream < a.streams; stream += l.threads / 32) {
    const device float* x = floats_at(l, a.x) + (ulong(l.group.y) * a.streams + stream) * a.width;
    float sum = 0.0f;
    for (uint col = l.lane; col < a.width; col += 32) sum += x[col];
    sum = simd_sum(sum);
    if (l.lane == 0) out[stream] = sum;
  }
  threadgroup_barrier(mem_flags::mem_device);
  if (l.simdgroup != 0) return;
  float greatest = -INFINITY, total = 0.0f;
  for (uint stream = l.lane; stream < a.streams; stream += 32) greatest = fmax(greatest, out[stream]);
  greatest = simd_max(greatest);
  for (uint stream = l.lane; stream < a.streams; stream += 32) total += precise::exp(out[stream] - greatest);
  total = simd_sum(total);
  for (uint stream = l.lane; stream < a.streams; stream += 32) {
    float sum = out[stream], root = precise::sqrt(fmax(fabs(sum), a.least_sum));
    // Zero and a NaN stay as they are.
    float logit = sum > 0.0f ? root : sum < 0.0f ? -root : sum;
    out[stream] = a.is_softmax != 0 ? precise::exp(sum - greatest) / total : times_sigmoid(1.0f, logit);
  }
}
