// Stands before MLX's C library, so that the backend's calls for Metal work on MLX's CPU device.
//
// MLX itself writes each kernel's source, as it would for Metal. That text is compiled with g++ against the headers
// beside this file, into FOLDER/kernels, and is run by device.cpp when MLX evaluates its node.
#include <dlfcn.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <map>
#include <mutex>
#include <sstream>

#include "device.hpp"
#include "mlx/c/error.h"
#include "mlx/c/fast.h"
#include "mlx/fast_primitives.h"

using namespace mlx::core;

namespace {

constexpr size_t MOST_ARGUMENTS = 31;
constexpr const char* COMPILE =
    "g++ -x c++ -std=c++14 -O1 -finline-functions -fPIC -shared -nostdlib -fno-plt -fvisibility=hidden -fno-exceptions "
    "-mavx2 -mfma -mf16c -ffp-contract=off -fno-math-errno -fno-strict-aliasing -ftrivial-auto-var-init=pattern "
    "-Werror=return-type -Wno-attributes -fsanitize=thread,alignment,bounds,shift-exponent -fno-sanitize-recover=all "
    "--param=tsan-instrument-func-entry-exit=0 -I" FOLDER "/include";

thread_local bool is_writing_source;
// The fibers are the process's, and so are these.
std::mutex device_lock;
std::map<std::string, std::pair<std::string, emulator_launch>> known;

// Gives the threadgroup its memory, and adds a function that calls the kernel as its signature says.
std::string for_the_emulator(std::string text, const std::string& name) {
  std::string opening = "[[kernel]] void " + name + "(\n", line, arguments, bytes = "0";
  size_t start = text.find(opening) + opening.size(), end = text.find(") {\n", start);
  std::map<std::string, std::string> attributes = {
      {"threadgroup_position_in_grid", "uint3{x, y, z}"},
      {"threads_per_threadgroup", "uint3{threads, 1, 1}"},
      {"simdgroup_index_in_threadgroup", "index / 32"},
      {"thread_index_in_simdgroup", "index % 32"},
  };
  for (std::istringstream lines(text.substr(start, end - start)); std::getline(lines, line);) {
    std::string attribute = line.substr(line.find("[[") + 2, line.find("]]") - line.find("[[") - 2);
    arguments += arguments.empty() ? "" : ", ";
    arguments += attribute.starts_with("buffer(") ? "(uint*)arguments[" + attribute.substr(6) + "]" : attributes.at(attribute);
  }
  if (size_t at = text.find("\nthreadgroup ", end); at != text.npos) {
    std::string type, variable;
    size_t len = text.find(';', at) - at;
    std::istringstream(text.substr(at, len)) >> line >> type >> variable;
    text.replace(at, len, "\n" + type + "& " + variable + " = *(" + type + "*)emulator_threadgroup_memory()");
    bytes = "sizeof(" + type + ")";
  }
  text.erase(start - opening.size(), sizeof "[[kernel]]");
  return text + "#pragma GCC visibility push(default)\nextern \"C\" const ulong threadgroup_bytes = " + bytes +
         ";\nextern \"C\" __attribute__((no_sanitize_thread)) void entry(void* const* arguments, uint x, uint y, uint z, "
         "uint threads, uint index) { " + name + "(" + arguments + "); }\n";
}

// The compiler is left to init, so that its memory does not count as this process's.
void compile(const std::string& text, const std::string& library) {
  std::string own = library + "." + std::to_string(getpid()), messages;
  std::ofstream(own + ".cpp") << text;
  std::string command = "(" + std::string(COMPILE) + " '" + own + ".cpp' -o '" + own + "' && mv '" + own + "' '" + library +
                        "' && mv '" + own + ".cpp' '" + library + ".cpp') 2>&1 &";
  FILE* output = popen(command.c_str(), "r");
  if (!output) throw std::runtime_error("cannot run g++");
  for (int letter; (letter = fgetc(output)) != EOF;) messages += char(letter);
  pclose(output);
  if (access(library.c_str(), R_OK)) throw std::runtime_error("a kernel does not compile: " + messages);
}

emulator_launch load(const std::string& name, const std::string& source) {
  if (auto found = known.find(name); found != known.end()) {
    if (found->second.first != source) throw std::runtime_error(name + " names two kernels");
    return found->second.second;
  }
  for (char letter : source) {
    if (letter & 0x80) throw std::runtime_error("MLX gives Metal only ASCII");
  }
  std::string text = for_the_emulator(source, name);
  std::string library = FOLDER "/kernels/" + std::to_string(std::hash<std::string>()(text)) + ".so";
  if (access(library.c_str(), R_OK)) compile(text, library);
  void* handle = dlopen(library.c_str(), RTLD_NOW);
  if (!handle) throw std::runtime_error(dlerror());
  emulator_launch launch = {(decltype(launch.entry))dlsym(handle, "entry"), *(unsigned long*)dlsym(handle, "threadgroup_bytes")};
  known[name] = {source, launch};
  return launch;
}

struct Emulated : Primitive {
  std::shared_ptr<fast::CustomKernel> custom;

  Emulated(Stream stream, std::shared_ptr<fast::CustomKernel> custom) : Primitive(stream), custom(custom) {}
  const char* name() const override { return "Emulated"; }
  void eval_gpu(const std::vector<array>&, std::vector<array>&) override {}

  void eval_cpu(const std::vector<array>& inputs, std::vector<array>& outputs) override {
    auto [name, source, grid, group, shapes, copies, initial, scalars, is_compiled, bytes, math_mode] = custom->state();
    auto require = [&](bool holds, const char* what) {
      if (!holds) throw std::runtime_error(name + ": " + what);
    };
    require(MathMode(math_mode) == MathMode::Safe, "MLX would compile with fast math");
    require(inputs.size() + outputs.size() <= MOST_ARGUMENTS, "Metal has not so many buffer arguments");
    auto [width, height, depth] = grid;
    auto [threads, group_height, group_depth] = group;
    require(width % threads == 0 && group_height * group_depth == 1, "the grid is not whole threadgroups of one dimension");

    outputs[0].set_data(allocator::malloc(outputs[0].nbytes()));
    std::vector<void*> arguments;
    std::vector<unsigned long> sizes;
    for (const auto& arrays : {inputs, outputs}) {
      for (array own : arrays) arguments.push_back(own.data<void>()), sizes.push_back(own.nbytes());
    }
    // Metal's encoder puts a barrier or a fence only before a launch that takes an earlier one's output.
    static thread_local const void* last_output;
    bool follows = !last_output || std::count(arguments.begin(), arguments.end() - 1, last_output);
    require(follows, "nothing orders this launch after the last");
    last_output = arguments.back();

    std::lock_guard lock(device_lock);
    emulator_launch launch = load(name, source);
    launch.groups[0] = width / threads, launch.groups[1] = height, launch.groups[2] = depth, launch.threads = threads;
    launch.arguments = arguments.data(), launch.sizes = sizes.data(), launch.count = arguments.size();
    const char* fault = emulator_run(&launch);
    require(!fault, fault);
  }
};

}  // namespace

// MLX asks this before it writes a kernel's source.
namespace mlx::core::metal {
bool is_available() { return is_writing_source; }
}  // namespace mlx::core::metal

extern "C" int mlx_fast_metal_kernel_apply(mlx_vector_array* outputs, mlx_fast_metal_kernel kernel, const mlx_vector_array inputs,
                                           const mlx_fast_metal_kernel_config config, const mlx_stream stream) {
  static auto real = (decltype(&mlx_fast_metal_kernel_apply))dlsym(RTLD_NEXT, "mlx_fast_metal_kernel_apply");
  Stream gpu(0, Device::gpu);
  is_writing_source = true;
  int status = real(outputs, kernel, inputs, config, {&gpu});
  is_writing_source = false;
  if (status) return status;
  array& output = ((std::vector<array>*)outputs->ctx)->at(0);
  auto custom = std::static_pointer_cast<fast::CustomKernel>(output.primitive_ptr());
  output = array(output.shape(), output.dtype(), std::make_shared<Emulated>(*(Stream*)stream.ctx, custom), output.inputs());
  return 0;
}

// Metal takes the pages as they are, where the CPU device would copy them. Its buffers begin with their size.
extern "C" mlx_array mlx_array_new_data_managed_payload(void* data, const int* shape, int dims, mlx_dtype, void* payload,
                                                        void (*release)(void*)) {
  if ((uintptr_t)data % getpagesize()) return mlx_error("Metal takes only whole pages"), mlx_array{};
  allocator::Buffer buffer((size_t*)data - 1);
  return {new array(buffer, Shape(shape, shape + dims), uint32, [=](allocator::Buffer) { release(payload); })};
}
