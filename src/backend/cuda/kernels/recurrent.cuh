// The gated delta rule, which ../../recurrent.rs defines.
//
// The columns of a head's matrix do not depend on each other, so a block takes some of them, for one value head of
// one sequence. A few neighbouring lanes hold two columns in registers, 16 rows each. The block readies the inputs of
// a batch of steps together, in shared memory, and then takes those steps in turn with no barrier.

constexpr u32 DELTA_BATCH = 16, DELTA_ROWS = 16;

struct DeltaRule {
  Walks walks;
  const float* parameters;
  float* out;
  u32 key_heads, key_dim, value_dim, head_decays, tiled_keys;
  // The lanes that share two columns: a power of two, which depends on `key_dim` alone.
  u32 lanes;
  // Where a state's matrices begin. They lie a column at a time, each padded to a multiple of four.
  u32 matrix_start;
  // The steps that shared memory has room for.
  u32 batch;
  // A floor of zero is none.
  float epsilon, decay_floor;
};

// In shared memory, a step has q, k and the decays for each lane's rows, and then v for the block's columns. Four
// floats of padding keep the lanes in different banks.
constexpr u32 DELTA_KEYS = DELTA_ROWS, DELTA_DECAYS = 2 * DELTA_ROWS, DELTA_LANE_FLOATS = 3 * DELTA_ROWS + 4;

struct DeltaBlock {
  u32 head, heads, lanes, first_column, columns;

  __device__ u32 rows() const { return DELTA_ROWS * lanes; }
  __device__ u32 values_start() const { return DELTA_LANE_FLOATS * lanes; }
  __device__ u32 step_floats() const { return values_start() + columns; }
  // Counting each lane's rows in turn: where one has its q, and which row of the matrix it is.
  __device__ u32 place(u32 i) const { return i / DELTA_ROWS * DELTA_LANE_FLOATS + i % DELTA_ROWS; }
  __device__ u32 row(u32 i) const { return 4 * (i % DELTA_ROWS / 4 * lanes + i / DELTA_ROWS) + i % 4; }
};

// What a step has beside its vectors.
struct alignas(16) DeltaScalars {
  float q_scale, k_scale, beta;
  WalkStep step;
};

// A thread convolves a channel for the whole batch, so that many loads are in flight. Padding becomes zeros.
DEVICE void convolve_batch(const DeltaRule& d, const DeltaBlock& b, const DeltaScalars* scalars, u32 count,
                           float* staged) {
  const Walks& w = d.walks;
  u32 key_head = d.tiled_keys ? b.head % d.key_heads : b.head / (b.heads / d.key_heads), keys = d.key_heads * d.key_dim;
#pragma unroll 1
  for (u32 own = threadIdx.x; own < 2 * b.rows() + b.columns; own += blockDim.x) {
    // Zero for q, one for k and two for v.
    u32 part = (own >= b.rows()) + (own >= 2 * b.rows()), in_part = own - part * b.rows();
    u32 index = part == 2 ? b.first_column + in_part : b.row(in_part);
    u32 channel = part * keys + (part == 2 ? b.head * d.value_dim : key_head * d.key_dim) + index;
    float sums[DELTA_BATCH] = {};
#pragma unroll 1
    for (u32 tap = 0; tap <= w.reach && index < (part == 2 ? d.value_dim : d.key_dim); tap++) {
      float weight = d.parameters[(u64)tap * w.channels + channel];
      const float* rows[DELTA_BATCH] = {};
#pragma unroll
      for (u32 i = 0; i < DELTA_BATCH; i++) {
        if (i < count) rows[i] = w.inputs[scalars[i].step.input - w.reach + tap];
      }
#pragma unroll
      for (u32 i = 0; i < DELTA_BATCH; i++) sums[i] = fmaf(input_value(rows[i], channel), weight, sums[i]);
    }
    u32 place = part == 2 ? b.values_start() + in_part : b.place(in_part) + part * DELTA_KEYS;
#pragma unroll
    for (u32 i = 0; i < DELTA_BATCH; i++) {
      if (i < count) staged[i * b.step_floats() + place] = sums[i];
    }
  }
}

// A warp finishes a step's inputs: the SiLU, the lengths of q and k, the decays and beta.
DEVICE void finish_inputs(const DeltaRule& d, const DeltaBlock& b, DeltaScalars& scalars, float* vectors) {
  const Walks& w = d.walks;
  u32 lane = threadIdx.x % 32, decays = b.heads * d.head_decays;
  const float* rates = d.parameters + (u64)(w.reach + 1) * w.channels;
  const float* gates = w.inputs[scalars.step.input] + w.channels;
  float beta_input = gates[decays + b.head], q_squares = 0, k_squares = 0, decay = 0;
#pragma unroll 1
  for (u32 i = lane; i < b.rows(); i += 32) {
    // Where a head has one decay, a lane's first serves for the rest.
    if (i == lane || d.head_decays > 1) {
      u32 at = b.head * d.head_decays + min(b.row(i), d.head_decays - 1);
      float x = gates[at] + rates[decays + at];
      decay = expf(d.decay_floor != 0 ? d.decay_floor * logistic(-rates[at] * x)
                                      : rates[at] * (fmaxf(x, 0) + log1pf(expf(-fabsf(x)))));
    }
    float *own = vectors + b.place(i), q = own[0] * logistic(own[0]), k = own[DELTA_KEYS] * logistic(own[DELTA_KEYS]);
    own[0] = q, own[DELTA_KEYS] = k, own[DELTA_DECAYS] = decay;
    q_squares = fmaf(q, q, q_squares), k_squares = fmaf(k, k, k_squares);
  }
  float* v = vectors + b.values_start();
#pragma unroll 1
  for (u32 column = lane; column < b.columns; column += 32) v[column] *= logistic(v[column]);
  q_squares = across_warp(q_squares, Sum()), k_squares = across_warp(k_squares, Sum());
  if (lane > 0) return;
  scalars.q_scale = 1 / sqrtf((q_squares + d.epsilon) * d.key_dim);
  scalars.k_scale = 1 / sqrtf(k_squares + d.epsilon);
  scalars.beta = logistic(beta_input);
}

DEVICE void sum_over_lanes(float (&sums)[2], u32 lanes) {
#pragma unroll
  for (u32 distance = 1; distance < 16; distance *= 2) {
    if (distance >= lanes) break;
    sums[0] += __shfl_xor_sync(~0u, sums[0], distance), sums[1] += __shfl_xor_sync(~0u, sums[1], distance);
  }
}

DEVICE float dot_of(float4 a, float4 b) { return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, a.x * b.x))); }

// The grid is sequences, by value heads, by sets of columns.
KERNEL __launch_bounds__(256, 2) delta_rule(DeltaRule d) {
  constexpr u32 FOURS = DELTA_ROWS / 4;
  u32 columns = 2 * blockDim.x / d.lanes, lane = threadIdx.x % d.lanes, own_column = threadIdx.x / d.lanes * 2;
  const DeltaBlock b = {blockIdx.y, gridDim.y, d.lanes, blockIdx.z * columns, columns};
  StepSequence sequence = d.walks.sequences[blockIdx.x];
  u32 column = b.first_column + own_column, column_fours = (d.key_dim + 3) / 4;
  // A lane has every `d.lanes`th four of a column's rows.
  float4* matrix = (float4*)(sequence.state + d.matrix_start) + (b.head * d.value_dim + column) * column_fours + lane;
  auto exists = [&](u32 c, u32 i) { return column + c < d.value_dim && i * d.lanes + lane < column_fours; };
  DeltaScalars* scalars = (DeltaScalars*)shared_memory();
  float* staged = (float*)(scalars + d.batch);
  float4 state[2][FOURS] = {};
  auto begin_walk = [&](u32 flags) {
    if (!(flags & (CLEAR_STATE | LOAD_STATE))) return;
#pragma unroll
    for (u32 at = 0; at < 2 * FOURS; at++) {
      u32 c = at / FOURS, i = at % FOURS;
      state[c][i] = make_float4(0, 0, 0, 0);
      if (flags & LOAD_STATE && exists(c, i)) state[c][i] = matrix[c * column_fours + i * d.lanes];
    }
  };

#pragma unroll 1
  for (u32 first = sequence.first_step; first < sequence.end_step; first += d.batch) {
    u32 count = min(d.batch, sequence.end_step - first);
    if (threadIdx.x < count) scalars[threadIdx.x].step = d.walks.steps[first + threadIdx.x];
    __syncthreads();
    // In decoding, most of the time goes to the matrix, which arrives while the inputs are readied.
    begin_walk(scalars[0].step.flags);
    convolve_batch(d, b, scalars, count, staged);
    __syncthreads();
#pragma unroll 1
    for (u32 i = threadIdx.x / 32; i < count; i += blockDim.x / 32) {
      finish_inputs(d, b, scalars[i], staged + i * b.step_floats());
    }
    __syncthreads();

#pragma unroll 1
    for (u32 index = 0; index < count; index++) {
      const DeltaScalars own = scalars[index];
      const float* vectors = staged + index * b.step_floats();
      const float4* q = (const float4*)(vectors + lane * DELTA_LANE_FLOATS);
      const float2 v = *(const float2*)(vectors + b.values_start() + own_column);
      if (index > 0) begin_walk(own.step.flags);
      float4 keys[FOURS];
      float recalled[2] = {}, output[2] = {};
#pragma unroll
      for (u32 i = 0; i < FOURS; i++) {
        float4 by = q[DELTA_DECAYS / 4 + i];
        keys[i] = q[DELTA_KEYS / 4 + i];
#pragma unroll
        for (u32 c = 0; c < 2; c++) {
          float4& s = state[c][i];
          s = make_float4(s.x * by.x, s.y * by.y, s.z * by.z, s.w * by.w);
          recalled[c] += dot_of(s, keys[i]);
        }
      }
      sum_over_lanes(recalled, d.lanes);
#pragma unroll
      for (u32 c = 0; c < 2; c++) {
        float delta = ((c ? v.y : v.x) - recalled[c] * own.k_scale) * own.beta * own.k_scale;
#pragma unroll
        for (u32 i = 0; i < FOURS; i++) {
          float4 &s = state[c][i], k = keys[i];
          s = {fmaf(k.x, delta, s.x), fmaf(k.y, delta, s.y), fmaf(k.z, delta, s.z), fmaf(k.w, delta, s.w)};
          output[c] += dot_of(s, q[i]);
        }
      }
      if (own.step.flags & STORE_STATE) {
#pragma unroll
        for (u32 at = 0; at < 2 * FOURS; at++) {
          u32 c = at / FOURS, i = at % FOURS;
          if (exists(c, i)) matrix[c * column_fours + i * d.lanes] = state[c][i];
        }
      }
      if (own.step.output_row == ~0u) continue;
      sum_over_lanes(output, d.lanes);
      float* out = d.out + ((u64)own.step.output_row * b.heads + b.head) * d.value_dim + column;
#pragma unroll
      for (u32 c = 0; c < 2; c++) {
        if (lane == 0 && column + c < d.value_dim) out[c] = output[c] * own.q_scale;
      }
    }
    __syncthreads();
  }
}
