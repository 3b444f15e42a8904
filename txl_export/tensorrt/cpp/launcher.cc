#include "launcher.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <stdexcept>
#include <utility>

namespace txl {
namespace {

constexpr int kMultiprocessorCount = 16;             // a CUdevice_attribute
constexpr int kMaxDynamicSharedBytes = 8;            // a CUfunction_attribute
constexpr unsigned kDefaultSharedBytes = 48 * 1024;  // a kernel has to ask for more
constexpr int64_t kOnnxFloat = 1;
constexpr std::string_view kMagic = "txl attention 3";

void Require(bool holds, const char* problem) {
  if (!holds) {
    throw std::runtime_error(std::string("the engine's kernels ") + problem +
                             "; build the engine and this library with one release of txl-export");
  }
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <typename Number = int64_t>
  Number Word(int64_t low, int64_t high = INT32_MAX) {
    int64_t word;
    std::memcpy(&word, Bytes(sizeof word).data(), sizeof word);  // CUDA's hosts are little-endian
    Require(low <= word && word <= high, "hold a size that is out of range");
    return static_cast<Number>(word);
  }

  std::string_view String() { return Bytes(Word<size_t>(0)); }

 private:
  std::string_view Bytes(size_t count) {
    Require(count <= rest_.size(), "are cut short");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

Kernel ReadKernel(Reader& reader, const std::vector<std::string_view>& sources) {
  Kernel kernel;
  reader.String();  // its key, which its place implies
  kernel.name = reader.String();
  kernel.rows = reader.Word(1);
  kernel.columns = reader.Word(1);
  kernel.threads = reader.Word<unsigned>(1);
  kernel.shared_bytes = reader.Word<unsigned>(0);
  for (int64_t left = reader.Word(0, kMostParameters); left > 0; --left) {
    // From the end, because the operands that a program lacks have no name, as kZero has none.
    const auto found = std::find(sources.rbegin(), sources.rend(), reader.String());
    Require(found != sources.rend(), "use a name that this library doesn't know");
    kernel.parameters.push_back(static_cast<size_t>(sources.rend() - found - 1));
  }
  kernel.cubin = reader.String();
  kernel.ptx = reader.String();
  return kernel;
}

// The few driver calls that we make. They are looked up on first use, so that the library
// compiles, and builds engines, on a machine that has no driver.
struct Driver {
  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    using Lookup = int(const char* name, void* function, int version, uint64_t flags, int* status);
    auto* lookup =
        reinterpret_cast<Lookup*>(library ? dlsym(library, "cuGetProcAddress_v2") : nullptr);
    const auto find = [&](const char* name, auto& function) {
      if (!lookup || lookup(name, &function, 12000, 0, nullptr) != 0 || !function) {
        throw std::runtime_error("this machine has no NVIDIA driver for CUDA 12 or later");
      }
    };
    find("cuGetErrorName", get_error_name);
    find("cuCtxGetCurrent", current_context);
    find("cuCtxGetDevice", current_device);
    find("cuDeviceGetAttribute", device_attribute);
    find("cuModuleLoadData", load_module);
    find("cuModuleUnload", unload_module);
    find("cuModuleGetFunction", module_function);
    find("cuFuncSetAttribute", set_function_attribute);
    find("cuMemcpyDtoDAsync", copy);
    find("cuMemsetD8Async", fill);
    find("cuLaunchKernel", launch);
  }

  int (*get_error_name)(int status, const char** name);
  int (*current_context)(Handle* context);
  int (*current_device)(int* device);
  int (*device_attribute)(int* value, int attribute, int device);
  int (*load_module)(Handle* module, const void* image);
  int (*unload_module)(Handle module);
  int (*module_function)(Handle* function, Handle module, const char* name);
  int (*set_function_attribute)(Handle function, int attribute, int value);
  int (*copy)(uint64_t target, uint64_t source, size_t bytes, Handle stream);
  int (*fill)(uint64_t target, unsigned char value, size_t bytes, Handle stream);
  int (*launch)(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                Handle stream, void** parameters, void** extra);
};

const Driver& Cuda() {
  static const Driver driver;
  return driver;
}

void Check(int status, const char* action) {
  if (status == 0) return;
  const char* name = nullptr;
  Cuda().get_error_name(status, &name);
  throw std::runtime_error(std::string(action) + " failed with " +
                           (name ? name : std::to_string(status)) + "; run: txl-export doctor");
}

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace

Program::Program(std::string_view bytes) : packed(bytes) {
  Reader reader(bytes);
  Require(bytes.size() < 8 + kMagic.size() || bytes.substr(8, kMagic.size()) == kMagic,
          "are in another format");
  reader.String();
  std::vector<std::string_view> sources;
  const int64_t input_count = reader.Word(kPositions + 1, kMostOperands - 3);
  for (int64_t left = input_count; left > 0; --left) {
    sources.push_back(reader.String());
    input_types.push_back(reader.Word(1));
  }
  for (int64_t left = reader.Word(1, 3); left > 0; --left) {
    sources.push_back(reader.String());
    outputs.push_back(reader.Word<size_t>(0, input_count - 1));
  }
  sources.resize(kMostOperands);
  sources.insert(sources.end(),
                 {"workspace", "length", "n_keys", "n_positions", "n_slots", "splits", ""});
  mem_len = reader.Word(0);
  workspace_bytes = reader.Word(0);
  max_splits = reader.Word(1);
  max_programs = reader.Word(1);
  reader.Word(2, 2);
  for (Kernel& kernel : kernels) kernel = ReadKernel(reader, sources);
}

std::shared_ptr<const Launcher> Launcher::For(const std::shared_ptr<const Program>& program) {
  static std::mutex mutex;
  static std::vector<std::weak_ptr<const Launcher>> loaded;

  Handle context = nullptr;
  Check(Cuda().current_context(&context), "finding the CUDA context");
  const std::lock_guard<std::mutex> lock(mutex);
  const auto gone = [](const auto& weak) { return weak.expired(); };
  loaded.erase(std::remove_if(loaded.begin(), loaded.end(), gone), loaded.end());
  for (const auto& weak : loaded) {
    const auto known = weak.lock();
    if (known && known->context_ == context && known->program_->packed == program->packed) {
      return known;
    }
  }
  const std::shared_ptr<const Launcher> made(new Launcher(program, context));
  loaded.push_back(made);
  return made;
}

Launcher::Launcher(std::shared_ptr<const Program> program, Handle context)
    : program_(std::move(program)), context_(context) {
  int device = 0;
  Check(Cuda().current_device(&device), "finding the GPU");
  Check(Cuda().device_attribute(&multiprocessors_, kMultiprocessorCount, device),
        "counting the GPU's multiprocessors");
  for (const Kernel& kernel : program_->kernels) functions_.push_back(Load(kernel));
}

Handle Launcher::Load(const Kernel& kernel) {
  Handle module = nullptr, function = nullptr;
  if (Cuda().load_module(&module, kernel.cubin.data()) != 0) {
    // A later chip, for which the driver compiles the same code itself.
    Check(Cuda().load_module(&module, kernel.ptx.c_str()), "loading the kernel");
  }
  modules_.emplace_back(module, Cuda().unload_module);
  Check(Cuda().module_function(&function, module, kernel.name.c_str()), "finding the kernel");
  if (kernel.shared_bytes > kDefaultSharedBytes) {
    const auto bytes = static_cast<int>(kernel.shared_bytes);
    Check(Cuda().set_function_attribute(function, kMaxDynamicSharedBytes, bytes),
          "reserving shared memory");
  }
  return function;
}

void Launcher::Enqueue(const Step& step) const {
  const Program& program = *program_;
  const auto [batch, length, heads, d_head] = step.shapes[kQuery];
  if (batch == 0 || length == 0) return;
  // The driver reads as many bytes as a parameter has, and an int32 is its word's first four.
  std::array<int64_t, kSourceCount> values{};
  std::copy(step.addresses.begin(), step.addresses.end(), values.begin());
  values[kWorkspace] = static_cast<int64_t>(step.workspace);
  values[kLength] = length;
  values[kKeyCount] = step.shapes[kKey][1];
  values[kPositionCount] = step.shapes[kPositions][1];

  // The kernel writes only the new tokens, so a ring that isn't shared needs the rest.
  for (size_t output = 1; output < program.outputs.size(); ++output) {
    const size_t ring = program.outputs[output];
    const auto [slots, key_heads, capacity, width] = step.shapes[ring];
    const uint64_t target = step.addresses[program.input_types.size() + output];
    const auto count = static_cast<size_t>(slots * key_heads * capacity * width);
    values[kSlotCount] = slots;
    if (target != step.addresses[ring]) {
      const size_t bytes = count * (program.input_types[ring] == kOnnxFloat ? 4 : 2);
      Check(Cuda().copy(target, step.addresses[ring], bytes, step.stream), "copying a memory");
    }
  }

  const auto& [wide, narrow] = program.kernels;
  const bool is_wide =
      length > narrow.rows && CeilDiv(length, wide.rows) * batch * heads >= multiprocessors_;
  const Kernel& kernel = is_wide ? wide : narrow;
  const int64_t tiles = CeilDiv(length, kernel.rows);
  const int64_t key_tiles = CeilDiv(program.mem_len + values[kKeyCount], kernel.columns);
  const int64_t room =
      std::min(int64_t{2} * multiprocessors_, program.max_programs) / (tiles * batch * heads);
  const int64_t most = is_wide ? 1 : std::clamp<int64_t>(room, 1, program.max_splits);
  values[kSplits] = CeilDiv(key_tiles, CeilDiv(key_tiles, most));
  if (values[kSplits] > 1) {  // other layers use the workspace too
    const auto bytes = static_cast<size_t>(4 * program.max_programs);
    Check(Cuda().fill(step.workspace, 0, bytes, step.stream), "clearing the counters");
  }

  std::array<void*, kMostParameters> parameters{};
  std::transform(kernel.parameters.begin(), kernel.parameters.end(), parameters.begin(),
                 [&](size_t source) { return &values[source]; });
  Check(Cuda().launch(functions_[is_wide ? 0 : 1], static_cast<unsigned>(tiles * values[kSplits]),
                      static_cast<unsigned>(heads), static_cast<unsigned>(batch), kernel.threads, 1,
                      1, kernel.shared_bytes, step.stream, parameters.data(), nullptr),
        "launching the kernel");
}

}  // namespace txl
