// All of the inline PTX. A "pair" is two f16 values in a word, the first in the low half.

DEVICE u8* shared_memory() {
  extern __shared__ __align__(128) u8 bytes[];
  return bytes;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// The same value. What is worked out from it stays where it is written, and holds no register across loops.
DEVICE u32 anew(u32 value) {
  asm volatile("" : "+r"(value));
  return value;
}

DEVICE float from_half(u16 bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

DEVICE u16 to_half(float value) {
  u16 bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

DEVICE float2 from_pair(u32 pair) {
  float2 values;
  asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
      : "=f"(values.x), "=f"(values.y)
      : "r"(pair));
  return values;
}

DEVICE u32 to_pair(float first, float second) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  // The instruction's first source goes to the high half.
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(first), "f"(second));
#else
  asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(to_half(first)), "h"(to_half(second)));
#endif
  return pair;
}

DEVICE u32 pair_sub(u32 a, u32 b) {
  u32 pair;
  asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

DEVICE u32 pair_fma(u32 a, u32 b, u32 c) {
  u32 pair;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  return pair;
}

// Within two units in the last place, and exact at zero. A result that would be subnormal is zero.
DEVICE float power_of_two(float exponent) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(exponent));
  return power;
}

// Starts to copy 16 aligned bytes from global to shared memory.
DEVICE void start_copy(void* to, const void* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from))
               : "memory");
#else
  *(uint4*)to = __ldg((const uint4*)from);
#endif
}

// The same, for 4 or 8 aligned bytes.
template <class Word>
DEVICE void start_small_copy(Word* to, const Word* from) {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)),
               "l"(__cvta_generic_to_global(from)), "n"(sizeof(Word))
               : "memory");
#else
  *to = __ldg(from);
#endif
}

// Waits for this thread's copies. Other threads see them after the next barrier.
DEVICE void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}

// A warp loads four 8 x 8 matrices of f16 from shared memory. Lane l names row l % 8 of matrix l / 8,
// and receives pair l % 4 of row l / 4 of each.
DEVICE void load_matrices(u32 (&pairs)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same, but lane l receives pair l % 4 of column l / 4 of each.
DEVICE void load_transposed(u32 (&pairs)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
               : "r"(shared_address(row))
               : "memory");
}

// A warp adds A (16 x 16) times the transpose of B (8 x 16) to sums (16 x 8). With g = lane / 4 and
// t = lane % 4, a lane has pair t of rows g and g + 8 of A, then pair t + 4 of each; pairs t and t + 4 of
// row g of B; and sums 2t and 2t + 1 of row g, then of row g + 8.
DEVICE void multiply_matrices(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
#else
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%8}, {%0, %1, %2, %3};\n\t"
      "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%6, %7}, {%9}, {%0, %1, %2, %3};"
#endif
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
