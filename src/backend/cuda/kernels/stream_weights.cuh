// A weight for each stream of a row, which ../../stream_weights.rs defines.
//
// A block takes a row, and a warp sums a stream.

struct StreamWeighing {
  const float* x;
  float* out;
  u32 streams, width, is_softmax;
  float least_sum;
};

KERNEL weigh_streams(StreamWeighing w) {
  float* sums = (float*)shared_memory();
  for (u32 stream = threadIdx.x / 32; stream < w.streams; stream += blockDim.x / 32) {
    const float* values = w.x + ((u64)blockIdx.x * w.streams + stream) * w.width;
    float sum = 0;
    // A row has few warps, so each needs many loads in flight.
#pragma unroll 16
    for (u32 col = threadIdx.x % 32; col < w.width; col += 32) sum += values[col];
    sum = across_warp(sum, Sum());
    if (threadIdx.x % 32 == 0) sums[stream] = sum;
  }
  __syncthreads();
  for (u32 stream = threadIdx.x; stream < w.streams; stream += blockDim.x) {
    float sum = sums[stream], weight;
    if (w.is_softmax) {
      float greatest = sums[0], total = 0;
      for (u32 other = 1; other < w.streams; other++) greatest = fmaxf(greatest, sums[other]);
      for (u32 other = 0; other < w.streams; other++) total += expf(sums[other] - greatest);
      weight = expf(sum - greatest) / total;
    } else {
      // Zero and a NaN stay as they are.
      float root = sqrtf(fmaxf(fabsf(sum), w.least_sum));
      weight = logistic(sum > 0 ? root : sum < 0 ? -root : sum);
    }
    w.out[(u64)blockIdx.x * w.streams + stream] = weight;
  }
}
