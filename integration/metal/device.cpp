// Runs a compiled kernel on ../gpu's fibers, and checks its every access to memory.
//
// Kernels are built with the thread sanitizer's instrumentation, and the functions that it calls are here. It is a
// fault to touch a byte that the launch did not declare, to read threadgroup memory that was not written, to share
// it with no barrier between, or to reach a barrier or a SIMD operation with only some threads.
#include "device.hpp"

#include <immintrin.h>

#include <algorithm>
#include <string>
#include <vector>

#include "../gpu/threads.hpp"

namespace {

constexpr unsigned LANES = 32, MOST_THREADS = 256, MOST_THREADGROUP_BYTES = 32 << 10;
constexpr unsigned READ = 1, WRITE = 2, FIRST_BUFFER = 2;

const emulator_launch* launch;
std::string fault;

struct Ranges {
  struct Range {
    uintptr_t start, end;
  };
  std::vector<Range> all;
  Range recent[4];
  unsigned oldest;

  void merge() {
    std::sort(all.begin(), all.end(), [](Range a, Range b) { return a.start < b.start; });
    size_t kept = 0;
    for (Range range : all) {
      if (kept && range.start <= all[kept - 1].end) all[kept - 1].end = std::max(all[kept - 1].end, range.end);
      else all[kept++] = range;
    }
    all.resize(kept);
    std::fill_n(recent, 4, Range{});
  }

  bool holds(uintptr_t start, uintptr_t end) {
    for (Range range : recent) {
      if (range.start <= start && end <= range.end) return true;
    }
    auto after = std::partition_point(all.begin(), all.end(), [=](Range range) { return range.start <= start; });
    if (after == all.begin() || end > after[-1].end) return false;
    recent[oldest++ % 4] = after[-1];
    return true;
  }
} readable, writable;

// Time goes up with each barrier and with each threadgroup.
uint64_t times[MOST_THREADS], latest_time, group_start;
constexpr unsigned MANY = ~0u;
struct {
  uint64_t written, read;
  unsigned writer, reader;
} uses[MOST_THREADGROUP_BYTES / 4];

void check_threadgroup(size_t offset, size_t len, bool writes) {
  unsigned thread = threadIdx.x;
  uint64_t now = times[thread];
  if (offset + len > launch->threadgroup_bytes) emulator_fault("an access is beyond threadgroup memory");
  for (auto* use = uses + offset / 4; use < uses + (offset + len + 3) / 4; use++) {
    if ((use->written == now && use->writer != thread) || (writes && use->read == now && use->reader != thread)) {
      emulator_fault("threads share threadgroup memory with no barrier between");
    }
    if (writes) {
      use->written = now, use->writer = thread;
    } else {
      if (use->written < group_start) emulator_fault("threadgroup memory is read before it is written");
      use->reader = use->read == now && use->reader != thread ? MANY : thread;
      use->read = now;
    }
  }
}

inline void check(const void* at, size_t len, bool writes) {
  uintptr_t start = (uintptr_t)at;
  char own_stack;
  if (start - (uintptr_t)&own_stack < gpu::STACK) return;
  if (start - (uintptr_t)gpu::shared < launch->threadgroup_bytes) return check_threadgroup(start - (uintptr_t)gpu::shared, len, writes);
  if (!(writes ? writable : readable).holds(start, start + len)) {
    emulator_fault(writes ? "a write is outside what the launch declared" : "a read is outside what the launch declared");
  }
}

// Switching fibers for each product would take most of the time, so a SIMD-group's are kept and done together.
constexpr unsigned KEPT_PRODUCTS = 32;
struct Product {
  float a[8][8], b[8][8];
  emulator_matrix* sums[LANES];
} products[MOST_THREADS / LANES][KEPT_PRODUCTS];
unsigned kept_products[MOST_THREADS];

// As in MLX's steel/gemm/mma.h.
constexpr unsigned row_of(unsigned lane) { return (lane / 4 & 4) + lane / 2 % 4; }
constexpr unsigned column_of(unsigned lane) { return (lane / 4 & 2) * 2 + lane % 2 * 2; }

void do_products(void* const*) {
  unsigned simdgroup = threadIdx.x / LANES, *kept = kept_products + LANES * simdgroup;
  if (std::count(kept, kept + LANES, kept[0]) != LANES && fault.empty()) fault = "only some lanes take part in a product";
  for (Product* product = products[simdgroup]; fault.empty() && product < products[simdgroup] + kept[0]; product++) {
    float sums[8][8];
#pragma GCC unroll 32
    for (unsigned lane = 0; lane < LANES; lane++) memcpy(&sums[row_of(lane)][column_of(lane)], product->sums[lane]->elements, 8);
    // Metal does not say in which order it sums, so this is not the order of a plain loop.
#pragma GCC unroll 8
    for (unsigned row = 0; row < 8; row++) {
      __m256 sum = _mm256_setzero_ps();
#pragma GCC unroll 8
      for (unsigned k = 0; k < 8; k++) sum = _mm256_fmadd_ps(_mm256_set1_ps(product->a[row][k]), _mm256_loadu_ps(product->b[k]), sum);
      _mm256_storeu_ps(sums[row], sum + _mm256_loadu_ps(sums[row]));
    }
#pragma GCC unroll 32
    for (unsigned lane = 0; lane < LANES; lane++) {
      memcpy(product->sums[lane]->elements, &sums[row_of(lane)][column_of(lane)], 8);
      product->sums[lane]->is_pending = false;
    }
  }
  std::fill_n(kept, LANES, 0);
}

// Every lane gets what `combine` makes of all their values.
template <class T, T (*combine)(T, T)>
T across_lanes(T own) {
  gpu::as_warp([](void* const* lanes) {
    for (unsigned width = LANES / 2; width; width /= 2) {
      for (unsigned lane = 0; lane < width; lane++) *(T*)lanes[lane] = combine(*(T*)lanes[lane], *(T*)lanes[lane + width]);
    }
    for (unsigned lane = 1; lane < LANES; lane++) *(T*)lanes[lane] = *(T*)lanes[0];
  }, &own);
  return own;
}

float sum_of(float a, float b) { return a + b; }
double greater_of(double a, double b) { return a > b || b != b ? a : b; }

// Every other launch takes its threadgroups backwards, so that a result which depends on their order differs.
bool is_backwards;
uint64_t started;

void run_thread(const void*) {
  if (started++ % launch->threads == 0) group_start = ++latest_time;
  times[threadIdx.x] = group_start, kept_products[threadIdx.x] = 0;
  auto place = [](unsigned index, unsigned count) { return is_backwards ? count - 1 - index : index; };
  if (!fault.empty()) return;
  launch->entry(launch->arguments, place(blockIdx.x, gridDim.x), place(blockIdx.y, gridDim.y), place(blockIdx.z, gridDim.z),
                launch->threads, threadIdx.x);
}

const char* read_touches() {
  const unsigned* table = (const unsigned*)launch->arguments[0];
  const unsigned* last = table + launch->sizes[0] / 4 - 1;
  auto first = (const emulator_touch*)last - *last;
  readable.all = {{(uintptr_t)table, (uintptr_t)first}}, writable.all = {};
  for (auto touch = first; touch < first + *last; touch++) {
    size_t index = FIRST_BUFFER + (touch->high & 255), len = (size_t)touch->len_high << 32 | touch->len_low;
    if (std::count(launch->arguments, launch->arguments + launch->count, launch->arguments[index]) > 1) return "a buffer is passed twice";
    for (size_t run = 0; run < touch->count; run++) {
      size_t offset = ((size_t)(touch->high >> 8) << 32 | touch->low) + run * touch->stride;
      if (offset + len > launch->sizes[index]) return "a view is beyond its buffer";
      uintptr_t start = (uintptr_t)launch->arguments[index] + offset;
      if (touch->access & READ) readable.all.push_back({start, start + len});
      if (touch->access & WRITE) writable.all.push_back({start, start + len});
    }
  }
  readable.merge(), writable.merge();
  return nullptr;
}

}  // namespace

extern "C" {

const char* emulator_run(const emulator_launch* given) {
  launch = given, fault.clear(), started = 0, is_backwards ^= true;
  if (launch->threads % LANES || launch->threads > MOST_THREADS) return "a threadgroup is not up to eight whole SIMD-groups";
  if (launch->threadgroup_bytes > MOST_THREADGROUP_BYTES) return "there is not so much threadgroup memory";
  if (const char* wrong = read_touches()) return wrong;
  dim3 groups = {launch->groups[0], launch->groups[1], launch->groups[2]};
  bool agrees = gpu::run_grid(run_thread, nullptr, groups, launch->threads, launch->threadgroup_bytes);
  return !fault.empty() ? fault.c_str() : agrees ? nullptr : "only some threads reach a barrier or a SIMD operation";
}

void emulator_fault(const char* what) {
  if (fault.empty()) fault = what;
  for (;;) gpu::pause(gpu::State::Done);
}

void* emulator_threadgroup_memory() { return gpu::shared; }

void emulator_barrier(bool orders_threadgroup_memory) {
  latest_time = std::max(latest_time, times[threadIdx.x] += orders_threadgroup_memory);
  gpu::pause(gpu::State::AtBlockBarrier);
}

unsigned long emulator_shuffle_xor(unsigned long value, unsigned distance) {
  struct Operands {
    unsigned long own, received;
    unsigned distance;
  } own = {value, 0, distance};
  gpu::as_warp([](void* const* operands) {
    auto lanes = (Operands* const*)operands;
    for (unsigned lane = 0; lane < LANES; lane++) lanes[lane]->received = lanes[lane ^ lanes[lane]->distance]->own;
  }, &own);
  return own.received;
}

float emulator_sum(float own) { return across_lanes<float, sum_of>(own); }
double emulator_max(double own) { return across_lanes<double, greater_of>(own); }
void emulator_finish_products() { gpu::as_warp(do_products, nullptr); }

void emulator_multiply(emulator_matrix* sums, float a0, float a1, float b0, float b1) {
  unsigned lane = threadIdx.x % LANES, row = row_of(lane), column = column_of(lane);
  Product& product = products[threadIdx.x / LANES][kept_products[threadIdx.x]++];
  product.a[row][column] = a0, product.a[row][column + 1] = a1, product.b[row][column] = b0, product.b[row][column + 1] = b1;
  product.sums[lane] = sums, sums->is_pending = true;
  if (kept_products[threadIdx.x] == KEPT_PRODUCTS) emulator_finish_products();
}

#define ACCESSES(len) \
  void __tsan_read##len(const void* at) { check(at, len, false); } \
  void __tsan_write##len(const void* at) { check(at, len, true); }
ACCESSES(1) ACCESSES(2) ACCESSES(4) ACCESSES(8) ACCESSES(16)
void __tsan_read_range(const void* at, size_t len) { check(at, len, false); }
void __tsan_write_range(const void* at, size_t len) { check(at, len, true); }
void __tsan_init() {}
void __ubsan_handle_type_mismatch_v1_abort(void*, void*) { emulator_fault("an access is not aligned"); }
void __ubsan_handle_out_of_bounds_abort(void*, void*) { emulator_fault("an array has no such element"); }
void __ubsan_handle_shift_out_of_bounds_abort(void*, void*, void*) { emulator_fault("a shift is too long"); }
}
