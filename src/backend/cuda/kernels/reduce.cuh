// Reductions in a fixed order, which give every thread the same bits.

struct Sum {
  __device__ float operator()(float a, float b) const { return a + b; }
};

// Of floats, it passes over a NaN.
struct Greatest {
  __device__ u32 operator()(u32 a, u32 b) const { return max(a, b); }
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Over the lanes whose numbers differ only in the bits from LOW up to HIGH.
template <int LOW, int HIGH, class T, class Combine>
DEVICE T across_lanes(T value, Combine combine) {
#pragma unroll
  for (int distance = HIGH; distance >= LOW; distance /= 2) {
    value = combine(value, __shfl_xor_sync(~0u, value, distance));
  }
  return value;
}

template <class T, class Combine>
DEVICE T across_warp(T value, Combine combine) {
  return across_lanes<1, 16>(value, combine);
}

// Takes a float of shared memory for each warp, so a barrier must come before a second call.
template <class Combine>
DEVICE float across_block(float value, Combine combine) {
  float* warps = (float*)shared_memory();
  value = across_warp(value, combine);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = warps[0];
#pragma unroll 1
  for (u32 warp = 1; warp < blockDim.x / 32; warp++) value = combine(value, warps[warp]);
  return value;
}
