// Runs one of the test driver's warp-wide instructions on registers that check_layouts.py fills.

#include "instructions.hpp"

struct Lane {
  // A row of a matrix in shared memory.
  uint4 row;
  unsigned a[4], b[4], loaded[4], transposed[4];
  float sums[4];
};

static void run_lane(const void* lanes) {
  Lane& own = ((Lane*)lanes)[threadIdx.x];
  load_matrices(own.loaded, &own.row);
  load_transposed(own.transposed, &own.row);
  multiply_matrices(own.sums, own.a, own.b[0], own.b[1]);
}

extern "C" bool run_lanes(Lane* lanes) { return gpu::run_grid(run_lane, lanes, {1, 1, 1}, 32, 0); }
