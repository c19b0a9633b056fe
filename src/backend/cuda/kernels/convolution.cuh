// The dilated convolution, which ../../convolution.rs defines, and the table of steps that the delta rule shares.
//
// The table lists rows of inputs: for each walk, those that came before it and then its own. An earlier row is in
// the state, or is an input of the same call, or is null for zeros. So no step's convolution waits for another's.

// Before a step, the delta rule's matrix is zeroed or loaded. After one, it is stored.
constexpr u32 CLEAR_STATE = 1, LOAD_STATE = 2, STORE_STATE = 4;

struct StepSequence {
  // It begins with the earlier inputs, the oldest first.
  float* state;
  u32 first_step, end_step;
  // Where the inputs that the state is to keep begin in the list, or all ones if it stays as it is.
  u32 kept, padding;
};

struct WalkStep {
  // Its place in the list of inputs, and its row of the output or else all ones.
  u32 input, output_row, flags;
};

struct Walks {
  const StepSequence* sequences;
  const float* const* inputs;
  const WalkStep* steps;
  // How many values of a row are convolved, and how many earlier rows a state keeps.
  u32 channels, reach;
};

DEVICE float logistic(float x) { return 1 / (1 + expf(-x)); }

DEVICE float input_value(const float* row, u32 channel) { return row ? row[channel] : 0; }

struct Convolution {
  Walks walks;
  const float* weights;
  float* out;
  u32 taps, dilation;
};

// The grid is steps, by channels.
KERNEL convolve(Convolution c) {
  const Walks& w = c.walks;
  WalkStep step = w.steps[blockIdx.x];
  u32 channel = own_column();
  if (channel >= w.channels || step.output_row == ~0u) return;
  const float* const* inputs = w.inputs + (step.input - w.reach);
  float sum = 0;
#pragma unroll 4
  for (u32 tap = 0; tap < c.taps; tap++) {
    sum = fmaf(input_value(inputs[tap * c.dilation], channel), c.weights[(u64)tap * w.channels + channel], sum);
  }
  c.out[(u64)step.output_row * w.channels + channel] = sum * logistic(sum);
}

// Gives each state its latest inputs, once every step has read the old ones. The grid is sequences, by channels.
KERNEL keep_inputs(Walks w) {
  StepSequence sequence = w.sequences[blockIdx.x];
  u32 channel = own_column();
  if (channel >= w.channels || sequence.kept == ~0u) return;
  // A row that was in the state only moves towards its start.
#pragma unroll 1
  for (u32 age = 0; age < w.reach; age++) {
    sequence.state[(u64)age * w.channels + channel] = input_value(w.inputs[sequence.kept + age], channel);
  }
}
