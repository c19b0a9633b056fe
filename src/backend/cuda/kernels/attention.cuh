// Attention over pages, in f32.
//
// A warp takes 32 *positions*, wherever their slots are, and sums their values from zero. Those sums join
// the softmax so far in position order. So the bits depend neither on the size of a block, nor on spans,
// nor on whether a row is a node of a tree. A position that a row does not see is never read.

// A row, and what it sees of its sequence's span.
struct Query {
  u32 row, slot, position, committed;
  u32 first_position, end_position;
  // Where its sequence's page 0 and the parent of its slot 0 would be in the tables. They may wrap.
  u32 pages, parents;
  u32 opens, closes;
};

struct Attention {
  // `sinks` is null, or has a score for each head.
  const float *q, *sinks;
  float *state, *out;
  const Query* queries;
  const u8* const* pages;
  const u32* parents;
  PageLayout layout;
  u32 heads, kv_heads, value_dim, state_cols;
  float scale;
};

// The dimensions of a value that a warp sums at once.
constexpr u32 VALUE_STEP = 128;

// Where one position's numbers and scales begin.
struct Stored {
  const u8 *numbers, *scales;
};

// WORDS pairs from dimension `dim` on. `stride` is from one unit to the next.
template <bool CODED, int WORDS>
DEVICE void load_numbers(float (&numbers)[2 * WORDS], Stored at, u32 stride, u32 dim) {
  const u8* from = at.numbers + dim / 8 * stride + dim % 8 * (CODED ? 1 : 2);
  u32 words[4];
  if (!CODED && WORDS == 4) {
    load_aligned<4>(words, from);
  } else if (CODED && WORDS == 2) {
    words[0] = load_u32(from);
  } else {
    uint2 two = __ldg((const uint2*)from);
    words[0] = two.x, words[1] = two.y;
  }
  u32 scale = CODED ? load_u16(at.scales + dim / 32 * 2 * PAGE_SLOTS) * 0x10001 : 0;
#pragma unroll
  for (int i = 0; i < WORDS; i++) {
    float2 two = from_pair(CODED ? pair_fma(code_pair(words[i / 2], i % 2, 128), scale, 0) : words[i]);
    numbers[2 * i] = two.x, numbers[2 * i + 1] = two.y;
  }
}

template <u32 HEADS, bool CODED>
DEVICE void score(float (&scores)[HEADS], const float* queries, Stored key, const PageLayout& l) {
#pragma unroll (HEADS == 1 ? 4 : 2)
  for (u32 dim = 0; dim < 8 * l.units; dim += 8) {
    float k[8];
    load_numbers<CODED, 4>(k, key, unit_stride(l, 0), dim);
#pragma unroll
    for (u32 i = 0; i < 2 * HEADS; i++) {
      float4 q = *(const float4*)(queries + dim * HEADS + 4 * i);
      const float* four = k + i % 2 * 4;
      scores[i / 2] = fmaf(q.w, four[3], fmaf(q.z, four[2], fmaf(q.y, four[1], fmaf(q.x, four[0], scores[i / 2]))));
    }
  }
}

template <u32 HEADS>
struct alignas(4 * HEADS < 16 ? 4 * HEADS : 16) EachHead {
  float of[HEADS];
};

template <u32 HEADS, bool CODED>
DEVICE void weigh(float (&sums)[HEADS][4], const EachHead<HEADS>* weights, const Stored* values, u32 first, u32 end,
                  u32 stride, u32 dim) {
#pragma unroll (HEADS == 1 ? 8 : 4)
  for (u32 index = first; index < end; index++) {
    float v[4];
    load_numbers<CODED, 2>(v, values[index], stride, dim);
    EachHead<HEADS> weight = weights[index];
#pragma unroll
    for (u32 i = 0; i < 4 * HEADS; i++) sums[i / 4][i % 4] = fmaf(weight.of[i / 4], v[i % 4], sums[i / 4][i % 4]);
  }
}

// What a warp found for one head: its greatest score, the sum of its weights, and what all that came
// before it must be multiplied by.
struct Summary {
  float greatest, total, fade;
};

// A block takes up to HEADS heads of one row that share a KV head. The grid is rows, by such sets.
template <u32 HEADS>
DEVICE void attend(const Attention& a) {
  const PageLayout& l = a.layout;
  const Query query = a.queries[blockIdx.x];
  const float LOWEST = __uint_as_float(0xff800000);
  u32 thread = threadIdx.x, threads = blockDim.x, lane = thread % 32, warp = thread / 32;
  u32 group = a.heads / a.kv_heads, sets = gridDim.y / a.kv_heads, kv_head = blockIdx.y / sets;
  u32 first_head = kv_head * group + blockIdx.y % sets * HEADS, heads = min(HEADS, (kv_head + 1) * group - first_head);
  u64 head_index = (u64)query.row * a.heads + first_head;
  float *out = a.out + head_index * a.value_dim, *state = a.state + head_index * a.state_cols;

  // `shared_bytes` in ../attention.rs adds these up.
  float* queries = (float*)shared_memory();  // [units][HEADS][8]
  float* sums = queries + 8 * l.units * HEADS;  // [warps][HEADS][VALUE_STEP]
  Stored* values = (Stored*)(sums + threads / 32 * HEADS * VALUE_STEP);
  EachHead<HEADS>* weights = (EachHead<HEADS>*)(values + threads);
  Summary* so_far = (Summary*)(weights + threads);
  Summary* summaries = so_far + HEADS;  // [warps][HEADS]

#pragma unroll 1
  for (u32 i = thread; i < 8 * l.units * HEADS; i += threads) {
    u32 head = i / 8 % HEADS, dim = i / (8 * HEADS) * 8 + i % 8;
    queries[i] = head < heads && dim < l.head_dim ? a.q[(head_index + head) * l.head_dim + dim] : 0;
  }
  if (thread < HEADS) {
    bool resumes = !query.opens && thread < heads;
    bool has_sink = a.sinks && thread < heads;
    so_far[thread].greatest = resumes ? state[thread * a.state_cols] : has_sink ? a.sinks[first_head + thread] : LOWEST;
    so_far[thread].total = resumes ? state[thread * a.state_cols + 1] : has_sink ? 1 : 0;
  }
#pragma unroll 1
  for (u32 i = thread; query.opens && i < heads * a.value_dim; i += threads) out[i] = 0;
  __syncthreads();

#pragma unroll 1
  for (u32 base = query.first_position / 32 * 32; base < query.end_position; base += threads) {
    // The threads whose positions are seen, and the warps that have any.
    u32 first = max(query.first_position, base) - base, end = min(query.end_position - base, threads);
    u32 warps = (end + 31) / 32, position = base + thread, value_part = l.parts - 1;
    bool is_seen = thread >= first && thread < end;
    float scores[HEADS] = {};
    if (is_seen) {
      u32 slot = position;
      if (position >= query.committed) {
        slot = query.slot;
#pragma unroll 1
        for (u32 up = position; up < query.position; up++) slot = a.parents[query.parents + slot];
      }
      const u8* part = a.pages[query.pages + slot / PAGE_SLOTS] + kv_head * l.parts * l.part_bytes;
      slot %= PAGE_SLOTS;
      Stored key = {part + number_offset(l, 0, slot, 0), part + scale_offset(l, slot, 0)};
      part += value_part * l.part_bytes;
      values[thread] = {part + number_offset(l, value_part, slot, 0), part + scale_offset(l, slot, 0)};
      l.number_bytes == 1 ? score<HEADS, true>(scores, queries, key, l) : score<HEADS, false>(scores, queries, key, l);
    }
#pragma unroll
    for (u32 head = 0; head < HEADS; head++) weights[thread].of[head] = is_seen ? scores[head] * a.scale : LOWEST;
#pragma unroll 1
    for (u32 head = 0; warp < warps && head < heads; head++) {
      float greatest = across_warp(weights[thread].of[head], Greatest());
      if (lane == 0) summaries[warp * HEADS + head].greatest = greatest;
    }
    __syncthreads();

#pragma unroll 1
    for (u32 head = 0; warp < warps && head < heads; head++) {
      Summary& own = summaries[warp * HEADS + head];
      float before = so_far[head].greatest;
#pragma unroll 1
      for (u32 other = 0; other < warp; other++) before = fmaxf(before, summaries[other * HEADS + head].greatest);
      float greatest = fmaxf(before, own.greatest), &weight = weights[thread].of[head];
      weight = is_seen ? expf(weight - greatest) : 0;
      float total = across_warp(weight, Sum());
      if (lane == 0) own.total = total, own.fade = before == greatest ? 1 : expf(before - greatest);
    }
    __syncthreads();

#pragma unroll 1
    for (u32 other = 0; thread < heads && other < warps; other++) {
      Summary next = summaries[other * HEADS + thread];
      so_far[thread].greatest = fmaxf(so_far[thread].greatest, next.greatest);
      so_far[thread].total = fmaf(so_far[thread].total, next.fade, next.total);
    }
#pragma unroll 1
    for (u32 step = 0; step < a.value_dim; step += VALUE_STEP) {
      u32 dim = step + 4 * lane, stride = unit_stride(l, value_part);
      if (warp < warps && dim < a.value_dim) {
        u32 from = max(first, 32 * warp), to = min(end, 32 * warp + 32);
        float own[HEADS][4] = {};
        l.number_bytes == 1 ? weigh<HEADS, true>(own, weights, values, from, to, stride, dim)
                            : weigh<HEADS, false>(own, weights, values, from, to, stride, dim);
#pragma unroll
        for (u32 head = 0; head < HEADS; head++) {
          *(float4*)(sums + (warp * HEADS + head) * VALUE_STEP + 4 * lane) =
              make_float4(own[head][0], own[head][1], own[head][2], own[head][3]);
        }
      }
      __syncthreads();
#pragma unroll 1
      for (u32 i = thread; i < heads * VALUE_STEP; i += threads) {
        u32 head = i / VALUE_STEP, dim = step + i % VALUE_STEP;
        if (dim >= a.value_dim) continue;
        float sum = out[head * a.value_dim + dim];
#pragma unroll 4
        for (u32 other = 0; other < warps; other++) {
          sum = fmaf(sum, summaries[other * HEADS + head].fade, sums[other * HEADS * VALUE_STEP + i]);
        }
        out[head * a.value_dim + dim] = sum;
      }
      __syncthreads();
    }
  }

#pragma unroll 1
  for (u32 i = thread; query.closes && i < heads * a.value_dim; i += threads) out[i] /= so_far[i / a.value_dim].total;
  if (!query.closes && thread < heads) {
    state[thread * a.state_cols] = so_far[thread].greatest, state[thread * a.state_cols + 1] = so_far[thread].total;
  }
}

KERNEL __launch_bounds__(512) attend_1(Attention a) { attend<1>(a); }
KERNEL __launch_bounds__(256) attend_4(Attention a) { attend<4>(a); }
KERNEL __launch_bounds__(128) attend_8(Attention a) { attend<8>(a); }
