// What every kernel uses. ../kernel.rs puts a kernel's constants before this, and its entry after its files.

#define UNROLL _Pragma("clang loop unroll(full)")
#define NONE 0xffffffffu

// The low byte of `high` says which of the launch's buffers. The other bits are an offset into it.
struct Address {
  uint low;
  uint high;
};

// One thread's view of a launch. `table` holds the arguments, and then any lists.
struct Launch {
  const device uint* table;
  device uchar* buffers[BUFFERS];
  uint3 group;
  uint threads;
  uint simdgroup;
  uint lane;
  uint index;
};

METAL_FUNC bool is_given(Address address) { return address.high != NONE; }

// Selects keep the pointers in registers, where an index would put them on the stack.
METAL_FUNC device uchar* bytes_at(const thread Launch& l, Address address) {
  device uchar* start = l.buffers[0];
  UNROLL for (uint i = 1; i < BUFFERS; i++) start = (address.high & 255u) == i ? l.buffers[i] : start;
  return start + (ulong(address.high >> 8) << 32 | ulong(address.low));
}

METAL_FUNC device float* floats_at(const thread Launch& l, Address address) {
  return (device float*)bytes_at(l, address);
}

template <typename T>
METAL_FUNC T item(const thread Launch& l, uint list, uint index) {
  T value = ((const device T*)(l.table + list))[index];
  return value;
}

// Where the grid has a row in y and its columns in x, a thread takes up to four columns.
#define EACH_COLUMN(col, l, cols) \
  for (uint col = 4 * l.group.x * l.threads + l.index; col < min(4 * (l.group.x + 1) * l.threads, uint(cols)); col += l.threads)

// Four of `count` values from `first` on, with zeros beyond the last.
METAL_FUNC float4 load_four(const device float* values, uint first, uint count) {
  if (first + 4 <= count) return float4(*(const device packed_float4*)(values + first));
  float4 four = float4(0.0f);
  UNROLL for (uint i = 0; i < 3; i++) {
    if (first + i < count) four[i] = values[first + i];
  }
  return four;
}

METAL_FUNC void store_four(device float* values, uint first, uint count, float4 four) {
  UNROLL for (uint i = 0; i < 4; i++) {
    if (first + i < count) values[first + i] = four[i];
  }
}

// `x` times the sigmoid of `logit`.
METAL_FUNC float times_sigmoid(float x, float logit) { return x / (1.0f + precise::exp(-logit)); }

METAL_FUNC void share() { threadgroup_barrier(mem_flags::mem_threadgroup); }

// Each lane holds two neighbours in one row of an 8 by 8 matrix. The layout is not documented: it is the one
// that MLX's own kernels rely on.
typedef simdgroup_matrix<float, 8, 8> Matrix;

METAL_FUNC uint matrix_row(uint lane) { return (lane >> 2 & 4u) | (lane >> 1 & 3u); }

// The lane has columns `2 * pair` and `2 * pair + 1`.
METAL_FUNC uint matrix_pair(uint lane) { return (lane >> 2 & 2u) | (lane & 1u); }

METAL_FUNC Matrix matrix_of(float first, float second) {
  Matrix matrix;
  matrix.thread_elements()[0] = first;
  matrix.thread_elements()[1] = second;
  return matrix;
}

METAL_FUNC float2 pair_of(thread Matrix& matrix) {
  float first = matrix.thread_elements()[0];
  float second = matrix.thread_elements()[1];
  return float2(first, second);
}

METAL_FUNC void add_product(thread Matrix& sums, Matrix a, Matrix b) { simdgroup_multiply_accumulate(sums, a, b, sums); }
