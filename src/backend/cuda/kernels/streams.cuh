// The operations of hyper-connections, as ../../streams.rs defines them.

constexpr u32 MOST_STREAMS = 8;
constexpr u32 NO_MATRIX = ~0u;

struct Balancing {
  float* x;
  const float *scales, *biases;
  u32 rows, streams, iterations;
  float eps;
};

// A warp takes a row. Its matrix is padded to 8 by 8 with zeros, of which a lane has one column of two rows.
KERNEL sinkhorn(Balancing b) {
  u32 row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32, n = b.streams;
  if (row >= b.rows) return;
  float* x = b.x + (u64)row * (2 + n) * n;
  if (lane < n) x[lane] = times_sigmoid(1, x[lane] * b.scales[0] + b.biases[lane]) + b.eps;
  if (lane >= n && lane < 2 * n) x[lane] = times_sigmoid(2, x[lane] * b.scales[1] + b.biases[lane]);

  u32 column = lane % MOST_STREAMS, lines[2] = {lane / MOST_STREAMS, lane / MOST_STREAMS + 4};
  float own[2];
  // A line of padding is divided by one.
  auto inverse = [=](float sum, u32 line) { return 1 / (line < n ? sum : 1); };
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    u32 at = (2 + lines[i]) * n + column;
    bool exists = lines[i] < n && column < n;
    float logit = exists ? x[at] * b.scales[2] + b.biases[at] : __uint_as_float(0xff800000);
    float greatest = across_lanes<1, 4>(logit, Greatest()), power = exists ? expf(logit - greatest) : 0;
    own[i] = power * inverse(across_lanes<1, 4>(power, Sum()), lines[i]) + (exists ? b.eps : 0);
  }
#pragma unroll 1
  for (u32 iteration = 0; iteration < b.iterations; iteration++) {
    if (iteration > 0) {
      float sums[2] = {across_lanes<1, 4>(own[0], Sum()), across_lanes<1, 4>(own[1], Sum())};
      own[0] *= inverse(sums[0] + b.eps, lines[0]), own[1] *= inverse(sums[1] + b.eps, lines[1]);
    }
    float factor = inverse(across_lanes<8, 16>(own[0] + own[1], Sum()) + b.eps, column);
    own[0] *= factor, own[1] *= factor;
  }
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    if (lines[i] < n && column < n) x[(2 + lines[i]) * n + column] = own[i];
  }
}

// `y` has `cols` values in a row, and `x` so many for each stream. A thread takes a column of them all.
struct Streams {
  float *x, *y;
  const float* weights;
  u32 cols, streams, weight_cols, gates, matrix;
};

// Null weights give the mean.
KERNEL sum_streams(Streams s) {
  if (own_column() >= s.cols) return;
  const float* x = s.x + (u64)blockIdx.x * s.streams * s.cols + own_column();
  float sum = 0;
#pragma unroll 4
  for (u32 i = 0; i < s.streams; i++) {
    sum += (s.weights ? s.weights[(u64)blockIdx.x * s.weight_cols + i] : 1.0f / s.streams) * x[i * s.cols];
  }
  s.y[(u64)blockIdx.x * s.cols + own_column()] = sum;
}

KERNEL add_to_streams(Streams s) {
  if (own_column() >= s.cols) return;
  float* x = s.x + (u64)blockIdx.x * s.streams * s.cols + own_column();
  const float* weights = s.weights + (u64)blockIdx.x * s.weight_cols;
  float y = s.y[(u64)blockIdx.x * s.cols + own_column()], old[MOST_STREAMS];
#pragma unroll
  for (u32 from = 0; from < MOST_STREAMS; from++) old[from] = from < s.streams ? x[from * s.cols] : 0;
#pragma unroll 1
  for (u32 to = 0; to < s.streams; to++) {
    float sum = x[to * s.cols];
    if (s.matrix != NO_MATRIX) {
      sum = 0;
#pragma unroll
      for (u32 from = 0; from < MOST_STREAMS; from++) {
        if (from < s.streams) sum = fmaf(weights[s.matrix + from * s.streams + to], old[from], sum);
      }
    }
    x[to * s.cols] = fmaf(weights[s.gates + to], y, sum);
  }
}
