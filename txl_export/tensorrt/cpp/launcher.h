// The compiled operator that an engine carries, and its launch: the twin of `Program` in
// backends/cuda/attention.py, which describes the format.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace txl {

constexpr size_t kMostOperands = 20, kMostParameters = 32;

// Where a kernel's argument comes from: an operand's address, by its index among the inputs and
// then the outputs, or one of these.
enum Source : size_t {
  kWorkspace = kMostOperands,
  kLength,
  kKeyCount,
  kPositionCount,
  kSlotCount,
  kSplits,
  kZero,
  kSourceCount
};

// Every program's first inputs.
enum Input : size_t { kQuery, kKey, kValue, kPositions };

struct Kernel {
  std::string name, cubin, ptx;
  int64_t rows, columns;  // of its tile
  unsigned threads, shared_bytes;
  std::vector<size_t> parameters;  // each one's source
};

struct Program {
  // Throws std::runtime_error unless the bytes are a whole program that this library can launch.
  explicit Program(std::string_view bytes);

  std::string packed;
  std::vector<int64_t> input_types;  // ONNX's numbers for them
  std::vector<size_t> outputs;       // the input that each is like; all but the first are rings
  int64_t mem_len, workspace_bytes, max_splits, max_programs;
  std::array<Kernel, 2> kernels;  // wide, and then narrow
};

using Handle = void*;  // a context, a module, a function or a stream

struct Step {
  std::array<uint64_t, kMostOperands> addresses;             // the inputs, and then the outputs
  std::array<std::array<int64_t, 4>, kMostOperands> shapes;  // the inputs
  uint64_t workspace;
  Handle stream;
};

// Its functions throw std::runtime_error where the driver fails, or the machine has none.
class Launcher {
 public:
  // The program's kernels in the current CUDA context. All layers and execution contexts that
  // have the same program share one copy, which is unloaded when the last of them goes.
  static std::shared_ptr<const Launcher> For(const std::shared_ptr<const Program>& program);

  // Neither allocates nor waits, so a CUDA graph can capture it.
  void Enqueue(const Step& step) const;

 private:
  using Module = std::unique_ptr<void, int (*)(Handle)>;

  Launcher(std::shared_ptr<const Program> program, Handle context);
  Handle Load(const Kernel& kernel);

  std::shared_ptr<const Program> program_;
  Handle context_;
  int multiprocessors_ = 0;
  std::vector<Module> modules_;
  std::vector<Handle> functions_;  // as the program's kernels
};

}  // namespace txl
