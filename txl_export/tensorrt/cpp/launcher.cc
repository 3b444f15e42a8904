#include "launcher.h"

#include <algorithm>
#include <mutex>
#include <utility>

namespace txl {
namespace {

constexpr unsigned kDefaultSharedBytes = 48 * 1024;  // a kernel has to ask for more

}  // namespace

std::shared_ptr<const Launcher> Launcher::For(const std::shared_ptr<const Program>& program) {
  static std::mutex mutex;
  static std::vector<std::weak_ptr<const Launcher>> loaded;

  Handle context = nullptr;
  Driver::Get().Check(Driver::Get().current_context(&context), "finding the CUDA context");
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
  driver_.Check(driver_.current_device(&device), "finding the GPU");
  driver_.Check(driver_.device_attribute(&multiprocessors_, Driver::kMultiprocessorCount, device),
                "counting the GPU's multiprocessors");
  for (const Kernel& kernel : program_->kernels) functions_.push_back(Load(kernel));
}

Handle Launcher::Load(const Kernel& kernel) {
  Handle module = nullptr, function = nullptr;
  if (driver_.load_module(&module, kernel.cubin.data()) != 0) {
    // A later chip or an older driver: it compiles the same code itself.
    driver_.Check(driver_.load_module(&module, kernel.ptx.c_str()), "loading the kernel");
  }
  modules_.emplace_back(module, driver_.unload_module);
  driver_.Check(driver_.module_function(&function, module, kernel.name.c_str()),
                "finding the kernel");
  if (kernel.shared_bytes > kDefaultSharedBytes) {
    driver_.Check(driver_.set_function_attribute(function, Driver::kMaxDynamicSharedBytes,
                                                 static_cast<int>(kernel.shared_bytes)),
                  "reserving shared memory");
  }
  return function;
}

void Launcher::Enqueue(const Step& step) const {
  if (step.batch == 0 || step.length == 0) return;
  // The driver reads as many bytes as a parameter has, and an int32 is its word's first four.
  std::array<uint64_t, kOperandCount> values{};
  std::copy(step.operands.begin(), step.operands.end(), values.begin());
  values[kPartials] = step.workspace;
  values[kLength] = static_cast<uint64_t>(step.length);
  values[kSlotCount] = static_cast<uint64_t>(step.slot_count);

  // The kernel writes only the new states, so a ring that isn't shared needs the rest.
  const auto ring_bytes = static_cast<size_t>(step.slot_count * program_->slot_bytes);
  for (const auto& [to, from] : {std::pair{kNewKeyRing, kKeyRing}, {kNewValueRing, kValueRing}}) {
    if (values[to] != values[from]) {
      driver_.Check(driver_.copy(values[to], values[from], ring_bytes, step.stream),
                    "copying a memory");
    }
  }

  const Plan plan = program_->schedule.For(step.batch, step.length, multiprocessors_);
  for (size_t index = 0; index < plan.count; ++index) {
    const auto& [variant, grid, splits] = plan.launches[index];
    const Kernel& kernel = program_->kernels[variant];
    values[kSplits] = static_cast<uint64_t>(splits);
    std::array<void*, kMostParameters> parameters{};
    std::transform(kernel.parameters.begin(), kernel.parameters.end(), parameters.begin(),
                   [&](Operand operand) { return &values[operand]; });
    driver_.Check(driver_.launch(functions_[variant], static_cast<unsigned>(grid[0]),
                                 static_cast<unsigned>(grid[1]), static_cast<unsigned>(grid[2]),
                                 kernel.threads, 1, 1, kernel.shared_bytes, step.stream,
                                 parameters.data(), nullptr),
                  "launching the kernel");
  }
}

}  // namespace txl
