// The operations of hyper-connections, as ../../streams.rs defines them.

constexpr u32 MOST_STREAMS = 8;
constexpr u32 NO_MATRIX = ~0u;

struct Balancing {
  float* x;
  const float *scales, *biases;
  u32 rows, streams, iterations;
  float eps;
};

// Divides each row or each column by its sum, given the steps between lines and along one.
DEVICE void divide_lines(float* matrix, u32 streams, u32 between, u32 along, float eps) {
#pragma unroll 1
  for (u32 line = 0; line < streams; line++) {
    float* first = matrix + line * between;
    float sum = 0;
#pragma unroll 1
    for (u32 i = 0; i < streams; i++) sum += first[i * along];
#pragma unroll 1
    for (u32 i = 0; i < streams; i++) first[i * along] /= sum + eps;
  }
}

// A thread takes a row, and works on its matrix in shared memory.
KERNEL sinkhorn(Balancing b) {
  u32 row = blockIdx.x * blockDim.x + threadIdx.x, n = b.streams;
  if (row >= b.rows) return;
  float* x = b.x + (u64)row * (2 + n) * n;
  // An odd stride keeps the threads in different banks.
  float* matrix = (float*)shared_memory() + threadIdx.x * (n * n | 1);
#pragma unroll 1
  for (u32 i = 0; i < n; i++) {
    x[i] = times_sigmoid(1, x[i] * b.scales[0] + b.biases[i]) + b.eps;
    x[n + i] = times_sigmoid(2, x[n + i] * b.scales[1] + b.biases[n + i]);
#pragma unroll 1
    for (u32 at = i * n; at < (i + 1) * n; at++) matrix[at] = x[2 * n + at] * b.scales[2] + b.biases[2 * n + at];
    float greatest = matrix[i * n];
#pragma unroll 1
    for (u32 at = i * n; at < (i + 1) * n; at++) greatest = fmaxf(greatest, matrix[at]);
#pragma unroll 1
    for (u32 at = i * n; at < (i + 1) * n; at++) matrix[at] = expf(matrix[at] - greatest);
  }
  divide_lines(matrix, n, n, 1, 0);
#pragma unroll 1
  for (u32 at = 0; at < n * n; at++) matrix[at] += b.eps;
#pragma unroll 1
  for (u32 iteration = 0; iteration < b.iterations; iteration++) {
    if (iteration > 0) divide_lines(matrix, n, n, 1, b.eps);
    divide_lines(matrix, n, 1, n, b.eps);
  }
#pragma unroll 1
  for (u32 at = 0; at < n * n; at++) x[2 * n + at] = matrix[at];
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
#pragma unroll 1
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
