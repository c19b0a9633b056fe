// What device.cpp does for a kernel. It includes nothing, so that a kernel compiles quickly.
#pragma once

// A lane's two elements of an 8 by 8 matrix.
struct emulator_matrix {
  float elements[2];
  bool is_pending;
};

// A launch's table ends with these, and then their number: `count` runs of bytes, `stride` apart.
struct emulator_touch {
  unsigned low, high, len_low, len_high, stride, count, access;
};

struct emulator_launch {
  void (*entry)(void* const* arguments, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned index);
  unsigned long threadgroup_bytes;
  unsigned groups[3], threads;
  // The table, a token, and then the buffers that addresses refer to.
  void* const* arguments;
  const unsigned long* sizes;
  unsigned count;
};

extern "C" {
// Returns what went wrong, or null.
const char* emulator_run(const emulator_launch* launch);

[[noreturn]] void emulator_fault(const char* what);
void* emulator_threadgroup_memory();
void emulator_barrier(bool orders_threadgroup_memory);
unsigned long emulator_shuffle_xor(unsigned long own, unsigned distance);
float emulator_sum(float own);
double emulator_max(double own);
void emulator_multiply(emulator_matrix* sums, float a0, float a1, float b0, float b1);
void emulator_finish_products();
}

inline void emulator_in_range(unsigned index, unsigned count) {
  if (index >= count) emulator_fault("a vector has no such element");
}
