// Runs a grid on one x86-64 thread, with a fiber for each CUDA thread.
//
// A warp runs as far as it can before the next one starts, and blocks take their warps in alternate
// directions, so a missing barrier gives a wrong answer. Shared memory starts as NaNs and ends at a guard.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdint>
#include <cstring>

struct dim3 {
  unsigned x, y, z;
};
static dim3 threadIdx, blockIdx, blockDim, gridDim;

// swapcontext would make a system call each time.
extern "C" void switch_stack(void** save, void* to);
asm(".pushsection .text\n.hidden switch_stack\nswitch_stack:\n"
    "push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
    "mov %rsp, (%rdi); mov %rsi, %rsp\n"
    "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; pop %rax; jmp *%rax\n.popsection");

namespace gpu {

constexpr size_t PAGE = 4096, MOST_THREADS = 1024, MOST_SHARED = 228 << 10, MOST_COPIES = 16;
// Not a power of two, or the tops of all stacks would share a few cache sets.
constexpr size_t STACK = (16 << 10) + 448;

inline size_t round_up(size_t size, size_t multiple) { return (size + multiple - 1) / multiple * multiple; }

// Bytes that are aligned to 16 and to no more, between pages that fault.
inline uint8_t* map_guarded(size_t size) {
  size_t inner = round_up(size, PAGE);
  void* map = mmap(nullptr, inner + 2 * PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (map == MAP_FAILED || mprotect((uint8_t*)map + PAGE, inner, PROT_READ | PROT_WRITE)) return nullptr;
  return (uint8_t*)map + PAGE + inner - round_up(size, 16);
}

inline void unmap_guarded(uint8_t* bytes, size_t size) {
  munmap(bytes - (uintptr_t)bytes % PAGE - PAGE, round_up(size, PAGE) + 2 * PAGE);
}

enum class State { Ready, AtWarpBarrier, AtBlockBarrier, Done };

struct Fiber {
  void* stack_pointer;
  State state;
  // The warp-wide instruction that it waits at, and its own operands.
  void (*instruction)(void* const* operands);
  // Copies that it has started, which happen only when it waits for them.
  struct {
    void* to;
    const void* from;
    size_t bytes;
  } copies[MOST_COPIES];
  unsigned copy_count;
};

static Fiber fibers[MOST_THREADS];
static void* operands[MOST_THREADS];
static void* scheduler;
static uint8_t* shared;
// Whether any thread has voted at the block's next barrier, and at its last one.
static bool votes, last_votes;
static void (*kernel)(const void*);
static const void* arguments;

inline void pause(State state) {
  fibers[threadIdx.x].state = state;
  switch_stack(&fibers[threadIdx.x].stack_pointer, scheduler);
}

// Waits for all 32 lanes. Then `instruction` runs once, on an array of their operands.
inline void as_warp(void (*instruction)(void* const*), void* own) {
  fibers[threadIdx.x].instruction = instruction, operands[threadIdx.x] = own;
  pause(State::AtWarpBarrier);
}

static void run_thread() {
  kernel(arguments);
  pause(State::Done);
}

// Runs a warp to the block's next barrier or to its end. False if its lanes disagree about either.
inline bool run_warp(unsigned first) {
  for (Fiber* lanes = fibers + first;;) {
    for (unsigned lane = 0; lane < 32; lane++) {
      threadIdx.x = first + lane;
      if (lanes[lane].state != State::Done) switch_stack(&scheduler, lanes[lane].stack_pointer);
    }
    for (unsigned lane = 1; lane < 32; lane++) {
      if (lanes[lane].state != lanes[0].state) return false;
      if (lanes[0].state == State::AtWarpBarrier && lanes[lane].instruction != lanes[0].instruction) return false;
    }
    if (lanes[0].state != State::AtWarpBarrier) return true;
    lanes[0].instruction(operands + first);
  }
}

inline bool run_block(size_t shared_bytes, bool backwards) {
  static uint8_t* const stacks = map_guarded(MOST_THREADS * STACK);
  static uint8_t* const shared_end = map_guarded(MOST_SHARED) + MOST_SHARED;
  shared = shared_end - round_up(shared_bytes, 16);
  memset(shared, 0xff, shared_bytes);
  for (unsigned thread = 0; thread < blockDim.x; thread++) {
    // Six registers, where to go, and the slot of a return address.
    void** frame = (void**)(stacks + (thread + 1) * STACK) - 8;
    frame[6] = (void*)run_thread;
    fibers[thread].stack_pointer = frame, fibers[thread].state = State::Ready, fibers[thread].copy_count = 0;
  }
  for (;;) {
    unsigned done = 0;
    for (unsigned turn = 0; turn < blockDim.x; turn += 32) {
      unsigned first = backwards ? blockDim.x - 32 - turn : turn;
      if (!run_warp(first)) return false;
      done += fibers[first].state == State::Done ? 32 : 0;
    }
    last_votes = votes, votes = false;
    if (done) return done == blockDim.x;
  }
}

// Blocks have one dimension, of whole warps. False if threads diverge at a barrier.
inline bool run_grid(void (*entry)(const void*), const void* given, dim3 grid, unsigned threads, size_t shared_bytes) {
  static bool backwards;
  kernel = entry, arguments = given, gridDim = grid, blockDim = {threads, 1, 1};
  for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++) {
    for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++) {
      for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) {
        if (!run_block(shared_bytes, backwards ^= 1)) return false;
      }
    }
  }
  return true;
}

}  // namespace gpu
