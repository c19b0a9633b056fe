// The gated delta rule, which ../../recurrent.rs defines, after `convolve` has left each token's channels in a row of
// `mixed`. `delta_gates` adds a record for each value head to that row, and `delta_rule` goes through the tokens.

// A record is the factors of the query and the key, beta, and then the decays.
#define RECORD (3 + HEAD_DECAYS)
// Eight lanes share a column of the state, and each has so many runs of four keys.
#define KEY_RUNS ((KEY_DIM + 31) / 32)

struct Delta {
  Lists lists;
  // `rates` are followed by their biases.
  Address mixed, rates, out;
  uint mixed_cols, key_heads, heads, value_dim, tiled_keys;
  // The floats in a page before its matrices.
  uint matrices;
  // A floor of zero is none.
  float epsilon, decay_floor;
};

METAL_FUNC uint channels_of(Delta a) { return 2 * a.key_heads * KEY_DIM + a.heads * a.value_dim; }

METAL_FUNC uint query_channel(Delta a, uint head) {
  return (a.tiled_keys != 0 ? head % a.key_heads : head / (a.heads / a.key_heads)) * KEY_DIM;
}

// Metal has no log1p, and the logarithm alone would lose a small result.
METAL_FUNC float softplus(float x) {
  float small = precise::exp(-fabs(x)), sum = 1.0f + small;
  return fmax(x, 0.0f) + (sum == 1.0f ? small : precise::log(sum) * (small / (sum - 1.0f)));
}

// A SIMD-group takes a head in x, of a token in y.
METAL_FUNC void delta_gates(const thread Launch& l, Delta a) {
  uint head = l.group.x, decays = a.heads * HEAD_DECAYS;
  device float* mixed = floats_at(l, a.mixed) + ulong(l.group.y) * a.mixed_cols;
  device float* record = mixed + channels_of(a) + head * RECORD;
  Token token = item<Token>(l, a.lists.tokens, l.group.y);
  const device float* gates = floats_at(l, token.input) + channels_of(a);
  const device float* rates = floats_at(l, a.rates);
  float2 squares = float2(0.0f);
  for (uint dim = l.lane; dim < KEY_DIM; dim += 32) {
    float2 both = float2(mixed[query_channel(a, head) + dim], mixed[a.key_heads * KEY_DIM + query_channel(a, head) + dim]);
    squares = squares + both * both;
  }
  float query_squares = simd_sum(squares.x), key_squares = simd_sum(squares.y);
  if (l.lane == 0) {
    record[0] = 1.0f / precise::sqrt((query_squares + a.epsilon) * float(KEY_DIM));
    record[1] = 1.0f / precise::sqrt(key_squares + a.epsilon);
    record[2] = times_sigmoid(1.0f, gates[decays + head]);
  }
  for (uint i = l.lane; i < HEAD_DECAYS; i += 32) {
    uint at = head * HEAD_DECAYS + i;
    float x = gates[at] + rates[decays + at];
    record[3 + i] = precise::exp(a.decay_floor != 0.0f ? times_sigmoid(a.decay_floor, -rates[at] * x) : rates[at] * softplus(x));
  }
}

METAL_FUNC float along_column(float4 own) {
  float sum = (own.x + own.y) + (own.z + own.w);
  UNROLL for (uint distance = 1; distance < 8; distance *= 2) sum += simd_shuffle_xor(sum, ushort(distance));
  return sum;
}

// The grid is columns, by heads, by sequences. The state stays in registers for a whole walk.
METAL_FUNC void delta_rule(const thread Launch& l, Delta a) {
  uint wanted = (l.group.x * l.threads + l.index) / 8, column = min(wanted, a.value_dim - 1), head = l.group.y;
  uint first_key = l.lane % 8 * 4, keys = a.key_heads * KEY_DIM;
  ulong own = a.matrices + (ulong(head) * a.value_dim + column) * KEY_DIM;
  bool is_real = wanted == column;
  const device float* all_mixed = floats_at(l, a.mixed);
  device float* out = floats_at(l, a.out) + head * a.value_dim + column;

  Sequence sequence = item<Sequence>(l, a.lists.sequences, l.group.z);
  for (uint w = sequence.first_walk; w < sequence.end_walk; w++) {
    Walk walk = item<Walk>(l, a.lists.walks, w);
    const device float* from = floats_at(l, walk.from) + own;
    float4 state[KEY_RUNS];
    UNROLL for (uint r = 0; r < KEY_RUNS; r++) {
      state[r] = is_real && is_given(walk.from) ? load_four(from, first_key + 32 * r, KEY_DIM) : float4(0.0f);
    }
    for (uint t = walk.first_token; t < walk.end_token; t++) {
      const device float* mixed = all_mixed + ulong(t) * a.mixed_cols;
      const device float* record = mixed + channels_of(a) + head * RECORD;
      const device float* query = mixed + query_channel(a, head);
      float4 key[KEY_RUNS], recalled = float4(0.0f), output = float4(0.0f);
      UNROLL for (uint r = 0; r < KEY_RUNS; r++) {
        key[r] = load_four(query + keys, first_key + 32 * r, KEY_DIM);
        state[r] = state[r] * (HEAD_DECAYS == 1 ? float4(record[3]) : load_four(record + 3, first_key + 32 * r, KEY_DIM));
        recalled = fma(state[r], key[r], recalled);
      }
      float value = mixed[2 * keys + head * a.value_dim + column];
      float change = (value - along_column(recalled) * record[1]) * record[2] * record[1];
      UNROLL for (uint r = 0; r < KEY_RUNS; r++) {
        state[r] = fma(key[r], float4(change), state[r]);
        output = fma(state[r], load_four(query, first_key + 32 * r, KEY_DIM), output);
      }
      Token token = item<Token>(l, a.lists.tokens, t);
      if (token.output != NONE) {
        float result = along_column(output) * record[0];
        if (is_real && first_key == 0) out[ulong(token.output) * a.heads * a.value_dim] = result;
      }
    }
    if (is_real && is_given(walk.to)) {
      device float* to = floats_at(l, walk.to) + own;
      UNROLL for (uint r = 0; r < KEY_RUNS; r++) store_four(to, first_key + 32 * r, KEY_DIM, state[r]);
    }
  }
}
