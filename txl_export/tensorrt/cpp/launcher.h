// The operator on a device: the twin of backends/tensorrt/launcher.py.
#pragma once

#include <array>
#include <memory>

#include "driver.h"
#include "program.h"

namespace txl {

struct Step {
  std::array<DevicePointer, kInputCount + kOutputCount> operands;
  int64_t batch, length, slot_count;
  DevicePointer workspace;
  Handle stream;
};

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

  const Driver& driver_ = Driver::Get();
  std::shared_ptr<const Program> program_;
  Handle context_;
  int multiprocessors_ = 0;
  std::vector<Module> modules_;
  std::vector<Handle> functions_;  // by variant
};

}  // namespace txl
