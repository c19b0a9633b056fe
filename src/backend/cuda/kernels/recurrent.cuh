// The gated delta rule, which ../../recurrent.rs defines.
//
// A block takes one value head of one sequence, and a thread one column of its state. A head's state
// in memory is S, and then the convolution's earlier inputs.

constexpr u32 MOST_KEY_DIM = 256;
// Before a step, the state is zeroed or loaded. After one, it is stored.
constexpr u32 CLEAR_STATE = 1, LOAD_STATE = 2, STORE_STATE = 4;

struct DeltaSequence {
  float* state;
  u32 first_step, end_step;
};

struct DeltaStep {
  const float* input;
  // All ones if it has no output.
  u32 output_row, flags;
};

struct DeltaRule {
  const DeltaSequence* sequences;
  const DeltaStep* steps;
  const float* parameters;
  float* out;
  u32 key_heads, key_dim, value_dim, taps, head_decays, tiled_keys;
  // A floor of zero is none.
  float epsilon, decay_floor;
};

DEVICE float logistic(float x) { return 1 / (1 + expf(-x)); }

// Every warp gets the same sum.
DEVICE float sum_of_squares(const float* values, u32 count) {
  float squares = 0;
  for (u32 i = threadIdx.x % 32; i < count; i += 32) squares = fmaf(values[i], values[i], squares);
  return across_warp(squares, Sum());
}

KERNEL delta_rule(DeltaRule d) {
  u32 head = blockIdx.y, heads = gridDim.y, column = threadIdx.x;
  u32 key_head = d.tiled_keys ? head % d.key_heads : head / (heads / d.key_heads);
  u32 keys = d.key_heads * d.key_dim, channels = 2 * keys + heads * d.value_dim, decays = heads * d.head_decays;
  u32 own_channels = 2 * d.key_dim + d.value_dim, matrix_len = d.key_dim * d.value_dim, last_tap = d.taps - 1;
  DeltaSequence sequence = d.sequences[blockIdx.x];
  float* matrix = sequence.state + (u64)head * (matrix_len + last_tap * own_channels);
  float* stored = matrix + matrix_len;
  float *q = (float*)shared_memory(), *k = q + d.key_dim, *v = k + d.key_dim;
  float *decay = v + d.value_dim, *earlier = decay + d.key_dim;
  const float *rates = d.parameters + (u64)d.taps * channels, *biases = rates + decays;
  float state[MOST_KEY_DIM];

  for (u32 index = sequence.first_step; index < sequence.end_step; index++) {
    DeltaStep step = d.steps[index];
    // A channel's earlier inputs belong to the one thread that convolves it.
    for (u32 own = column; own < own_channels; own += blockDim.x) {
      u32 channel = own < 2 * d.key_dim ? own / d.key_dim * keys + key_head * d.key_dim + own % d.key_dim
                                        : 2 * keys + head * d.value_dim + own - 2 * d.key_dim;
      float newer = step.input[channel], sum = newer * d.parameters[(u64)last_tap * channels + channel];
      for (u32 tap = last_tap; tap-- > 0;) {
        u32 at = tap * own_channels + own;
        float older = step.flags & CLEAR_STATE ? 0 : step.flags & LOAD_STATE ? stored[at] : earlier[at];
        earlier[at] = newer;
        if (step.flags & STORE_STATE) stored[at] = newer;
        sum = fmaf(older, d.parameters[(u64)tap * channels + channel], sum);
        newer = older;
      }
      q[own] = sum * logistic(sum);
    }
    for (u32 row = column; row < d.key_dim; row += blockDim.x) {
      u32 at = head * d.head_decays + row % d.head_decays;
      float x = step.input[channels + at] + biases[at];
      decay[row] = expf(d.decay_floor != 0 ? d.decay_floor * logistic(-rates[at] * x)
                                           : rates[at] * (fmaxf(x, 0) + log1pf(expf(-fabsf(x)))));
    }
    __syncthreads();
    float q_scale = 1 / sqrtf((sum_of_squares(q, d.key_dim) + d.epsilon) * d.key_dim);
    float k_scale = 1 / sqrtf(sum_of_squares(k, d.key_dim) + d.epsilon);

    if (column < d.value_dim) {
      float recalled = 0, output = 0;
      for (u32 row = 0; row < d.key_dim; row++) {
        float before = step.flags & CLEAR_STATE  ? 0
                       : step.flags & LOAD_STATE ? matrix[row * d.value_dim + column]
                                                 : state[row];
        state[row] = before * decay[row];
        recalled = fmaf(state[row], k[row], recalled);
      }
      float delta = (v[column] - recalled * k_scale) * logistic(step.input[channels + decays + head]) * k_scale;
      for (u32 row = 0; row < d.key_dim; row++) {
        state[row] = fmaf(k[row], delta, state[row]);
        output = fmaf(state[row], q[row], output);
        if (step.flags & STORE_STATE) matrix[row * d.value_dim + column] = state[row];
      }
      if (step.output_row != ~0u) d.out[((u64)step.output_row * heads + head) * d.value_dim + column] = output * q_scale;
    }
    __syncthreads();
  }
}
