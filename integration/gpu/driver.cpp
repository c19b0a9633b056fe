// A libcuda.so for tests, which runs the kernels' source on the CPU.
//
// A stream does nothing until the host waits for it, or for something that depends on it. So whatever
// relies on an order that no event enforces gives a wrong answer. These variables change the device:
//
//   TEST_GPU_BYTES       its memory
//   TEST_GPU_TAKEN       memory that it reports as free but cannot allocate, as if another program took it
//   TEST_GPU_CAPABILITY  such as 86; zero means that there is no device
//   TEST_GPU_INTEGRATED  1 if its memory is the host's
//   TEST_GPU_DRY         1 to run no kernel and no copy to the device, and to give allocations no memory
//   TEST_GPU_BROKEN      a file; once it exists, the next kernel crashes
//   TEST_GPU_SKIP        a kernel that does nothing
//   TEST_GPU_PEAK        a file that is told the most memory that was ever allocated

#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "instructions.hpp"
#include "kernels.cu"

namespace {

enum Code {
  SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_CONTEXT = 201, NO_BINARY_FOR_GPU = 209,
  INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600, ILLEGAL_ADDRESS = 700, ALREADY_REGISTERED = 712,
  NOT_REGISTERED = 713, LAUNCH_FAILED = 719
};

struct Kernel {
  const char* name;
  void (*run)(const void*);
  size_t argument_bytes;
  mutable unsigned most_shared = 48 << 10;
};

template <auto ENTRY, class Arguments>
Kernel describe(const char* name, void (*)(Arguments)) {
  return {name, [](const void* given) { ENTRY(*(const Arguments*)given); }, sizeof(Arguments)};
}

#define K(name) describe<name>(#name, name)
const Kernel KERNELS[] = {
    K(row_ops), K(copy_words), K(expand_runs), K(expand_any),
    K(product_any), K(product_32), K(product_64), K(product_128),
    K(head_product), K(head_product_transposed),
    K(move_slots), K(attend_128), K(attend_512), K(join_blocks),
    K(write_entries), K(copy_entries), K(gather_entries), K(score_entries), K(pool_entries),
    K(sinkhorn), K(sum_streams), K(add_to_streams), K(weigh_streams), K(delta_rule), K(convolve), K(keep_inputs)};

using Clock = std::chrono::steady_clock;

struct Stream {
  std::deque<std::function<Code()>> work;
};

// A point in a stream, which an event stands for until it is recorded again.
struct Mark {
  Stream* stream;
  bool passed;
  Clock::time_point time;
};

struct Event {
  bool timed;
  std::shared_ptr<Mark> mark;
};

// Sizes by address.
struct Ranges : std::map<uintptr_t, size_t> {
  bool hold(const void* start, size_t size) const {
    auto next = upper_bound((uintptr_t)start);
    return next != begin() && (uintptr_t)start + size <= (--next)->first + next->second;
  }
};

std::mutex& lock = *new std::mutex;
Ranges &device_memory = *new Ranges, &locked_memory = *new Ranges;
size_t used_bytes, peak_bytes;
// As `test_gpu_counts` gives them.
thread_local struct Counts {
  uint64_t launches, allocations, copies, copied_bytes;
} counts;
// As on a real device, a crash spoils every later call.
Code crash;
thread_local void* current_context;

size_t setting(const char* name, size_t otherwise) { return getenv(name) ? atoll(getenv(name)) : otherwise; }
size_t total_bytes() { return setting("TEST_GPU_BYTES", 4ull << 30); }
bool is_dry() { return setting("TEST_GPU_DRY", 0); }
int capability() { return setting("TEST_GPU_CAPABILITY", 86); }
int most_shared() { return (capability() == 75 ? 64 : capability() == 90 ? 227 : 99) << 10; }

void step(Stream& stream) {
  auto work = std::move(stream.work.front());
  stream.work.pop_front();
  if (!crash) crash = work();
}

Code reach(const Mark* mark) {
  while (mark && !mark->passed && !crash) step(*mark->stream);
  return crash;
}

Code drain(Stream& stream) {
  while (!stream.work.empty()) step(stream);
  return crash;
}

Code copy(Stream* stream, void* to, const void* from, size_t size, const void* device, const void* host) {
  if (!device_memory.hold(device, size)) return INVALID_VALUE;
  counts.copies++, counts.copied_bytes += size;
  if (is_dry() && to == host) {
    // Arbitrary numbers, so that routers choose all sorts of experts.
    for (size_t i = 0; i < size / sizeof(float); i++) ((float*)to)[i] = drand48();
  }
  if (is_dry()) return SUCCESS;
  if (!locked_memory.hold(host, size)) {
    if (!drain(*stream)) memcpy(to, from, size);
    return crash;
  }
  stream->work.push_back([=] {
    if (!device_memory.hold(device, size) || !locked_memory.hold(host, size)) return ILLEGAL_ADDRESS;
    return memcpy(to, from, size), SUCCESS;
  });
  return SUCCESS;
}

}  // namespace

#define API extern "C" __attribute__((visibility("default"))) int
#define IN_CONTEXT                 \
  std::lock_guard held(lock);      \
  if (!current_context) return INVALID_CONTEXT; \
  if (crash) return crash

API test_gpu_counts(Counts* out) { return *out = counts, SUCCESS; }

API cuInit(unsigned) { return capability() ? SUCCESS : NO_DEVICE; }
API cuDriverGetVersion(int* version) { return *version = 12080, SUCCESS; }
API cuDeviceGet(int* device, int ordinal) { return *device = 0, ordinal ? INVALID_VALUE : SUCCESS; }
API cuDeviceGetName(char* name, int size, int) { return snprintf(name, size, "Emulated GPU"), SUCCESS; }
API cuDevicePrimaryCtxRetain(void** context, int) { return *context = &lock, SUCCESS; }
API cuDevicePrimaryCtxRelease_v2(int) { return SUCCESS; }
API cuCtxSetCurrent(void* context) { return current_context = context, SUCCESS; }

API cuDeviceGetAttribute(int* value, int attribute, int) {
  enum { MULTIPROCESSORS = 16, INTEGRATED = 18, MAJOR = 75, MINOR = 76, MOST_SHARED = 97 };
  switch (attribute) {
    // So few that tiny models fill them, and every size of tile gets its turn. A dry run has an H100's.
    case MULTIPROCESSORS: return *value = is_dry() ? 132 : 2, SUCCESS;
    case INTEGRATED: return *value = setting("TEST_GPU_INTEGRATED", 0), SUCCESS;
    case MAJOR: return *value = capability() / 10, SUCCESS;
    case MINOR: return *value = capability() % 10, SUCCESS;
    case MOST_SHARED: return *value = most_shared(), SUCCESS;
    default: return INVALID_VALUE;
  }
}

API cuGetErrorString(int code, const char** text) {
  *text = code == OUT_OF_MEMORY   ? "out of memory"
          : code == NO_DEVICE     ? "no CUDA-capable device is detected"
          : code == LAUNCH_FAILED ? "unspecified launch failure"
                                  : nullptr;
  return *text ? SUCCESS : INVALID_VALUE;
}

API cuModuleLoadData(std::string** module, const char* ptx) {
  IN_CONTEXT;
  const char* target = strstr(ptx, ".target sm_");
  if (!target || atoi(target + strlen(".target sm_")) > capability()) return NO_BINARY_FOR_GPU;
  return *module = new std::string(ptx), SUCCESS;
}

API cuModuleUnload(std::string* module) { return delete module, SUCCESS; }

// The kernel must be in the PTX too, with arguments of the same size.
API cuModuleGetFunction(const Kernel** function, std::string* module, const char* name) {
  IN_CONTEXT;
  for (const Kernel& kernel : KERNELS) {
    if (strcmp(kernel.name, name)) continue;
    std::string parameter = " " + std::string(name) + "_param_0[" + std::to_string(kernel.argument_bytes) + "]";
    if (module->find(parameter) != module->npos) return *function = &kernel, SUCCESS;
  }
  return NOT_FOUND;
}

API cuFuncSetAttribute(const Kernel* kernel, int attribute, int value) {
  IN_CONTEXT;
  const int MOST_DYNAMIC_SHARED = 8;
  if (attribute != MOST_DYNAMIC_SHARED || value > most_shared()) return INVALID_VALUE;
  return kernel->most_shared = value, SUCCESS;
}

API cuLaunchKernel(const Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned threads_y,
                   unsigned threads_z, unsigned shared_bytes, Stream* stream, void** parameters, void** extra) {
  IN_CONTEXT;
  bool grid_fits = x - 1 < 0x7fffffff && y - 1 < 65535 && z - 1 < 65535;
  bool block_fits = threads - 1 < gpu::MOST_THREADS && threads % 32 == 0 && threads_y == 1 && threads_z == 1;
  if (!grid_fits || !block_fits || shared_bytes > kernel->most_shared || extra) return INVALID_VALUE;
  const char *skipped = getenv("TEST_GPU_SKIP"), *broken = getenv("TEST_GPU_BROKEN");
  counts.launches++;
  if (is_dry() || (skipped && !strcmp(skipped, kernel->name))) return SUCCESS;
  stream->work.push_back([=, arguments = std::string((const char*)parameters[0], kernel->argument_bytes)] {
    if (broken && !access(broken, F_OK)) return LAUNCH_FAILED;
    return gpu::run_grid(kernel->run, arguments.data(), {x, y, z}, threads, shared_bytes) ? SUCCESS : LAUNCH_FAILED;
  });
  return SUCCESS;
}

API cuMemGetInfo_v2(size_t* free, size_t* total) {
  IN_CONTEXT;
  return *total = total_bytes(), *free = *total - used_bytes, SUCCESS;
}

API cuMemAlloc_v2(uint8_t** address, size_t size) {
  IN_CONTEXT;
  if (!size) return INVALID_VALUE;
  if (used_bytes + size + setting("TEST_GPU_TAKEN", 0) > total_bytes()) return OUT_OF_MEMORY;
  static uintptr_t unmapped = 1ull << 56;
  if (is_dry()) {
    *address = (uint8_t*)unmapped, unmapped += gpu::round_up(size, 512);
  } else {
    if (!(*address = gpu::map_guarded(size))) return OUT_OF_MEMORY;
    memset(*address, 0xff, size);
  }
  counts.allocations++;
  device_memory[(uintptr_t)*address] = size, used_bytes += size;
  if (used_bytes > peak_bytes && getenv("TEST_GPU_PEAK")) {
    FILE* report = fopen(getenv("TEST_GPU_PEAK"), "w");
    fprintf(report, "%zu", peak_bytes = used_bytes), fclose(report);
  }
  return SUCCESS;
}

// It waits for nothing, since the real one only "may".
API cuMemFree_v2(uint8_t* address) {
  IN_CONTEXT;
  auto freed = device_memory.extract((uintptr_t)address);
  if (!freed) return INVALID_VALUE;
  if (!is_dry()) gpu::unmap_guarded(address, freed.mapped());
  return used_bytes -= freed.mapped(), SUCCESS;
}

API cuMemHostRegister_v2(void* address, size_t size, unsigned) {
  IN_CONTEXT;
  if (!size) return INVALID_VALUE;
  return locked_memory.emplace((uintptr_t)address, size).second ? SUCCESS : ALREADY_REGISTERED;
}

API cuMemHostUnregister(void* address) {
  IN_CONTEXT;
  return locked_memory.erase((uintptr_t)address) ? SUCCESS : NOT_REGISTERED;
}

API cuMemHostGetDevicePointer_v2(void** address, void* host, unsigned) {
  IN_CONTEXT;
  return *address = host, locked_memory.hold(host, 1) ? SUCCESS : INVALID_VALUE;
}

API cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  IN_CONTEXT;
  return copy(stream, to, from, size, to, from);
}

API cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t size, Stream* stream) {
  IN_CONTEXT;
  return copy(stream, to, from, size, from, to);
}

API cuStreamCreate(Stream** stream, unsigned) {
  IN_CONTEXT;
  return *stream = new Stream, SUCCESS;
}

// Marks may still point at it.
API cuStreamDestroy_v2(Stream* stream) {
  IN_CONTEXT;
  return drain(*stream);
}

API cuStreamWaitEvent(Stream* stream, Event* event, unsigned) {
  IN_CONTEXT;
  return stream->work.push_back([mark = event->mark] { return reach(mark.get()); }), SUCCESS;
}

API cuEventCreate(Event** event, unsigned flags) {
  IN_CONTEXT;
  const unsigned DISABLE_TIMING = 2;
  return *event = new Event{!(flags & DISABLE_TIMING), nullptr}, SUCCESS;
}

API cuEventDestroy_v2(Event* event) { return delete event, SUCCESS; }

API cuEventRecord(Event* event, Stream* stream) {
  IN_CONTEXT;
  event->mark = std::make_shared<Mark>(Mark{stream, false, {}});
  stream->work.push_back([mark = event->mark] { return mark->passed = true, mark->time = Clock::now(), SUCCESS; });
  return SUCCESS;
}

API cuEventQuery(Event* event) {
  IN_CONTEXT;
  return !event->mark || event->mark->passed ? SUCCESS : NOT_READY;
}

API cuEventSynchronize(Event* event) {
  IN_CONTEXT;
  return reach(event->mark.get());
}

API cuEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  IN_CONTEXT;
  if (!start->timed || !end->timed || !start->mark || !end->mark) return INVALID_HANDLE;
  if (!start->mark->passed || !end->mark->passed) return NOT_READY;
  *milliseconds = std::chrono::duration<float, std::milli>(end->mark->time - start->mark->time).count();
  return SUCCESS;
}
