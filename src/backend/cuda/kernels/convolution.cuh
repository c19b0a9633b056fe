// The dilated convolution, which ../../convolution.rs defines. It takes the delta rule's table of steps.
//
// The grid has a sequence in x, and a thread takes one channel.

constexpr u32 MOST_REACH = 64;

struct Convolution {
  const DeltaSequence* sequences;
  const DeltaStep* steps;
  const float* weights;
  float* out;
  u32 channels, taps, dilation;
};

KERNEL convolve(Convolution c) {
  u32 channel = own_column(), reach = (c.taps - 1) * c.dilation;
  if (channel >= c.channels) return;
  DeltaSequence sequence = c.sequences[blockIdx.x];
  float* stored = sequence.state + channel;
  // The earlier inputs, the oldest first, and then the current one.
  float inputs[MOST_REACH + 1];

  for (u32 index = sequence.first_step; index < sequence.end_step; index++) {
    DeltaStep step = c.steps[index];
    for (u32 token = 0; token < reach; token++) {
      inputs[token] = step.flags & CLEAR_STATE  ? 0
                      : step.flags & LOAD_STATE ? stored[(u64)token * c.channels]
                                                : inputs[token + 1];
    }
    inputs[reach] = step.input[channel];
    float sum = 0;
    for (u32 tap = 0; tap < c.taps; tap++) {
      sum = fmaf(inputs[tap * c.dilation], c.weights[(u64)tap * c.channels + channel], sum);
    }
    if (step.output_row != ~0u) c.out[(u64)step.output_row * c.channels + channel] = sum * logistic(sum);
    if (step.flags & STORE_STATE) {
      for (u32 token = 0; token < reach; token++) stored[(u64)token * c.channels] = inputs[token + 1];
    }
  }
}
