// The softmax of attention, a block of positions at a time. Scores are exponents of two.
//
// A block's weights, their total and its sums of values start from nothing, relative to its own greatest score.
// Then `join` adds them to what came before, in position order. Whichever kernel does that, in whichever call,
// the arithmetic is the same. So the bits depend neither on spans nor on how positions are split over the GPU.

constexpr float LOG2_E = 1.442695041f;
// A head's values are summed in slices of up to this many dimensions, each with a softmax state of its own.
constexpr u32 SLICE_DIMS = 512;
// A row starts from its sinks, and not from `state` and `out`; its sums are divided at the end.
constexpr u32 ROW_OPENS = 1, ROW_CLOSES = 2;

struct QueryRow {
  u32 row, flags;
  // The positions that it sees in this launch.
  u32 first, end;
  // If they are split, where its block 0 would be among the partial results. It may wrap.
  u32 partials;
};

struct Softmax {
  float greatest, total;
};

struct AttentionResults {
  const QueryRow* rows;
  // Null, or a score for each head.
  const float* sinks;
  float *state, *out;
  // For each block of a split row and each head, `partial_cols` values: a `Softmax` for each of four slices,
  // and then the sums.
  float* partials;
  u32 heads, value_dim, state_cols, partial_cols;
};

constexpr u32 PARTIAL_STATES = 8;

DEVICE float minus_infinity() { return __uint_as_float(0xff800000); }

// What the sums so far and a block's sums are multiplied by.
struct Blend {
  float fade, weight;
};

DEVICE Blend join(Softmax& so_far, Softmax block) {
  bool rises = block.greatest > so_far.greatest;
  float lesser = power_of_two(-fabsf(block.greatest - so_far.greatest));
  Blend blend = {rises ? lesser : 1, rises ? 1 : lesser};
  so_far = {rises ? block.greatest : so_far.greatest, fmaf(block.total, blend.weight, so_far.total * blend.fade)};
  return blend;
}

// The grid's z is the slice, in every kernel of attention.
DEVICE float* state_of(const AttentionResults& r, const QueryRow& row, u32 head) {
  return r.state + ((u64)row.row * r.heads + head) * r.state_cols + 2 * blockIdx.z;
}

DEVICE float* sums_of(const AttentionResults& r, const QueryRow& row, u32 head) {
  return r.out + ((u64)row.row * r.heads + head) * r.value_dim;
}

DEVICE float* partial_of(const AttentionResults& r, const QueryRow& row, u32 head, u32 block) {
  return r.partials + ((u64)(row.partials + block) * r.heads + head) * r.partial_cols;
}

DEVICE Softmax resume_softmax(const AttentionResults& r, const QueryRow& row, u32 head) {
  if (row.flags & ROW_OPENS) return r.sinks ? Softmax{r.sinks[head] * LOG2_E, 1} : Softmax{minus_infinity(), 0};
  const float* state = state_of(r, row, head);
  return {state[0], state[1]};
}

// Returns what the sums are multiplied by as they are stored. Of a head's threads, one `keeps` the state.
DEVICE float leave_softmax(const AttentionResults& r, const QueryRow& row, u32 head, Softmax softmax, bool keeps) {
  if (row.flags & ROW_CLOSES) return 1 / softmax.total;
  float* state = state_of(r, row, head);
  if (keeps) state[0] = softmax.greatest, state[1] = softmax.total;
  return 1;
}

// Joins the partial results of split rows. The grid is rows, by heads, by slices, and a thread takes a dimension.
KERNEL __launch_bounds__(SLICE_DIMS, 1) join_blocks(AttentionResults r) {
  // The loads of so many blocks are in flight at once.
  constexpr u32 AHEAD = 16;
  QueryRow row = r.rows[blockIdx.x];
  u32 head = blockIdx.y, dim = blockIdx.z * SLICE_DIMS + threadIdx.x;
  Softmax softmax = resume_softmax(r, row, head);
  // The state has been read before it is replaced.
  __syncthreads();
  if (dim >= r.value_dim) return;
  float* out = sums_of(r, row, head) + dim;
  float sum = row.flags & ROW_OPENS ? 0 : *out;
  u32 end = (row.end + BLOCK_POSITIONS - 1) / BLOCK_POSITIONS;
#pragma unroll 1
  for (u32 first = row.first / BLOCK_POSITIONS; first < end; first += AHEAD) {
    float2 states[AHEAD];
    float sums[AHEAD];
#pragma unroll
    for (u32 i = 0; i < AHEAD; i++) {
      const float* partial = partial_of(r, row, head, min(first + i, end - 1));
      states[i] = __ldg((const float2*)partial + blockIdx.z), sums[i] = __ldg(partial + PARTIAL_STATES + dim);
    }
#pragma unroll
    for (u32 i = 0; i < AHEAD; i++) {
      Softmax next = softmax;
      Blend blend = join(next, {states[i].x, states[i].y});
      if (first + i < end) softmax = next, sum = fmaf(sums[i], blend.weight, sum * blend.fade);
    }
  }
  *out = sum * leave_softmax(r, row, head, softmax, threadIdx.x == 0);
}
