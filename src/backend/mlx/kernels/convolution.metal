// The SiLU of a causal convolution with TAPS taps, DILATION tokens apart, as ../../convolution.rs defines it.

#define REACH ((TAPS - 1) * DILATION)

struct Convolution {
  Lists lists;
  Address weights, out;
  // With `keeps_all`, each token's result goes to the row of its own number.
  uint channels, out_cols, keeps_all;
};

// The grid has the sequences in y, and a thread takes a channel.
METAL_FUNC void convolve(const thread Launch& l, Convolution a) {
  uint channel = l.group.x * l.threads + l.index;
  if (channel >= a.channels) return;
  float weights[TAPS];
  UNROLL for (uint tap = 0; tap < TAPS; tap++) weights[tap] = floats_at(l, a.weights)[ulong(tap) * a.channels + channel];
  device float* out = floats_at(l, a.out) + channel;

  Sequence sequence = item<Sequence>(l, a.lists.sequences, l.group.y);
  for (uint w = sequence.first_walk; w < sequence.end_walk; w++) {
    Walk walk = item<Walk>(l, a.lists.walks, w);
    // The earlier inputs, the oldest first, and then the current one.
    float inputs[REACH + 1];
    const device float* from = floats_at(l, walk.from) + channel;
    UNROLL for (uint i = 0; i != REACH; i++) inputs[i] = is_given(walk.from) ? from[ulong(i) * a.channels] : 0.0f;
    for (uint t = walk.first_token; t < walk.end_token; t++) {
      Token token = item<Token>(l, a.lists.tokens, t);
      inputs[REACH] = floats_at(l, token.input)[channel];
      float sum = 0.0f;
      UNROLL for (uint tap = 0; tap < TAPS; tap++) sum = fma(inputs[tap * DILATION], weights[tap], sum);
      uint row = a.keeps_all != 0 ? t : token.output;
      if (row != NONE) out[ulong(row) * a.out_cols] = times_sigmoid(sum, sum);
      UNROLL for (uint i = 0; i != REACH; i++) inputs[i] = inputs[i + 1];
    }
    if (is_given(walk.to)) {
      device float* to = floats_at(l, walk.to) + channel;
      UNROLL for (uint i = 0; i != REACH; i++) to[ulong(i) * a.channels] = inputs[i];
    }
  }
}
