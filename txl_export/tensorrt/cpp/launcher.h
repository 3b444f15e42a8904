// Runs a program on a GPU: the twin of `Program.enqueue` in backends/cuda/attention.py.
#pragma once

#include <array>
#include <memory>

#include "program.h"

namespace txl {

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
