// txl::RelativeAttention as a TensorRT plugin: the twin of tensorrt/plugin.py.
// This is the only file that needs TensorRT's headers, and it links to none of its libraries.
#include <NvInferRuntime.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <stdexcept>

#include "launcher.h"

namespace txl {
namespace {

using namespace nvinfer1;

constexpr char kNamespace[] = "txl", kName[] = "RelativeAttention", kVersion[] = "3";

std::atomic<ILoggerFinder*> logger_finder;

// No exception may cross into TensorRT, so each is logged and becomes the result `failure`.
template <typename Result, typename Work>
Result Guarded(Result failure, Work work) noexcept {
  try {
    return work();
  } catch (const std::exception& error) {
    ILoggerFinder* finder = logger_finder;
    if (ILogger* logger = finder ? finder->findLogger() : nullptr) {
      logger->log(ILogger::Severity::kERROR, error.what());
    } else {
      std::fprintf(stderr, "%s::%s: %s\n", kNamespace, kName, error.what());
    }
    return failure;
  }
}

DataType FromOnnx(int64_t element_type) {
  if (element_type == 1) return DataType::kFLOAT;
  if (element_type == 7) return DataType::kINT64;
  if (element_type == 10) return DataType::kHALF;
  if (element_type == 16) return DataType::kBF16;
  throw std::runtime_error("the engine's kernels have an unknown element type; build it again");
}

uint64_t Address(const void* pointer) { return reinterpret_cast<uint64_t>(pointer); }

class Plugin final : public IPluginV3,
                     public IPluginV3OneCore,
                     public IPluginV3OneBuildV2,
                     public IPluginV3OneRuntime {
 public:
  Plugin(std::shared_ptr<const Program> program, bool in_place)
      : program_(std::move(program)),
        in_place_(in_place),
        field_("program", program_->packed.data(), PluginFieldType::kUNKNOWN,
               static_cast<int32_t>(program_->packed.size())) {
    for (const int64_t type : program_->input_types) types_.push_back(FromOnnx(type));
    for (const size_t input : program_->outputs) types_.push_back(DataType{types_[input]});
    fields_.nbFields = 1;
    fields_.fields = &field_;
  }

  IPluginCapability* getCapabilityInterface(PluginCapabilityType type) noexcept override {
    if (type == PluginCapabilityType::kBUILD) return static_cast<IPluginV3OneBuildV2*>(this);
    if (type == PluginCapabilityType::kRUNTIME) return static_cast<IPluginV3OneRuntime*>(this);
    return static_cast<IPluginV3OneCore*>(this);
  }
  IPluginV3* clone() noexcept override {
    return Guarded<IPluginV3*>(nullptr, [&] { return new Plugin(program_, in_place_); });
  }
  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }

  int32_t getNbOutputs() const noexcept override { return static_cast<int32_t>(OutputCount()); }
  int32_t getOutputDataTypes(DataType* outputs, int32_t, const DataType*,
                             int32_t input_count) const noexcept override {
    for (size_t i = 0; i < OutputCount(); ++i) outputs[i] = types_[InputCount() + i];
    return static_cast<size_t>(input_count) != InputCount();
  }
  int32_t getOutputShapes(const DimsExprs* inputs, int32_t input_count, const DimsExprs*, int32_t,
                          DimsExprs* outputs, int32_t, IExprBuilder&) noexcept override {
    if (static_cast<size_t>(input_count) != InputCount()) return 1;
    for (size_t i = 0; i < OutputCount(); ++i) outputs[i] = inputs[program_->outputs[i]];
    return 0;
  }
  bool supportsFormatCombination(int32_t position, const DynamicPluginTensorDesc* tensors, int32_t,
                                 int32_t) noexcept override {
    const PluginTensorDesc& tensor = tensors[position].desc;
    return tensor.format == TensorFormat::kLINEAR &&
           tensor.type == types_[static_cast<size_t>(position)];
  }
  int32_t getAliasedInput(int32_t output) noexcept override {
    const size_t input = program_->outputs[static_cast<size_t>(output)];
    return in_place_ && output > 0 ? static_cast<int32_t>(input) : -1;
  }
  size_t getWorkspaceSize(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) const noexcept override {
    return static_cast<size_t>(program_->workspace_bytes);
  }
  // The kernels serve every shape.
  int32_t configurePlugin(const DynamicPluginTensorDesc*, int32_t, const DynamicPluginTensorDesc*,
                          int32_t) noexcept override {
    return 0;
  }
  int32_t onShapeChange(const PluginTensorDesc*, int32_t, const PluginTensorDesc*,
                        int32_t) noexcept override {
    return 0;
  }

  const PluginFieldCollection* getFieldsToSerialize() noexcept override { return &fields_; }
  IPluginV3* attachToContext(IPluginResourceContext*) noexcept override { return clone(); }
  int32_t enqueue(const PluginTensorDesc* shapes, const PluginTensorDesc*,
                  const void* const* inputs, void* const* outputs, void* workspace,
                  cudaStream_t stream) noexcept override {
    Step step{{}, {}, Address(workspace), stream};
    for (size_t i = 0; i < InputCount(); ++i) {
      step.addresses[i] = Address(inputs[i]);
      std::copy_n(shapes[i].dims.d, step.shapes[i].size(), step.shapes[i].begin());
    }
    for (size_t i = 0; i < OutputCount(); ++i)
      step.addresses[InputCount() + i] = Address(outputs[i]);
    return Guarded(1, [&] {
      // Only here is the engine's CUDA context sure to be current. TensorRT itself needs one
      // step before a capture, so a CUDA graph never holds this load.
      if (!launcher_) launcher_ = Launcher::For(program_);
      launcher_->Enqueue(step);
      return 0;
    });
  }

 private:
  size_t InputCount() const { return program_->input_types.size(); }
  size_t OutputCount() const { return program_->outputs.size(); }

  std::shared_ptr<const Program> program_;
  std::vector<DataType> types_;  // the inputs, and then the outputs
  bool in_place_;                // only the builder asks
  PluginField field_;
  PluginFieldCollection fields_;
  std::shared_ptr<const Launcher> launcher_;
};

class Creator final : public IPluginCreatorV3One {
 public:
  Creator() {
    names_.nbFields = static_cast<int32_t>(fields_.size());
    names_.fields = fields_.data();
  }

  const char* getPluginName() const noexcept override { return kName; }
  const char* getPluginVersion() const noexcept override { return kVersion; }
  const char* getPluginNamespace() const noexcept override { return kNamespace; }
  const PluginFieldCollection* getFieldNames() noexcept override { return &names_; }

  // From a node's attributes while building, and from the serialized fields later.
  IPluginV3* createPlugin(const char*, const PluginFieldCollection* given,
                          TensorRTPhase) noexcept override {
    return Guarded<IPluginV3*>(nullptr, [&] {
      const std::string_view in_place = Bytes(*given, "in_place");
      return new Plugin(std::make_shared<const Program>(Bytes(*given, "program")),
                        in_place.empty() || in_place[0] != 0);
    });
  }

 private:
  static std::string_view Bytes(const PluginFieldCollection& given, std::string_view name) {
    for (int32_t i = 0; i < given.nbFields; ++i) {
      const PluginField& field = given.fields[i];
      if (field.name == name && field.data && field.length > 0) {
        return {static_cast<const char*>(field.data), static_cast<size_t>(field.length)};
      }
    }
    return {};
  }

  std::array<PluginField, 2> fields_ = {PluginField("program", nullptr, PluginFieldType::kINT8),
                                        PluginField("in_place", nullptr, PluginFieldType::kINT64)};
  PluginFieldCollection names_;
};

}  // namespace
}  // namespace txl

// What IPluginRegistry::loadLibrary looks for.
#pragma GCC visibility push(default)
extern "C" void setLoggerFinder(nvinfer1::ILoggerFinder* finder) { txl::logger_finder = finder; }

extern "C" nvinfer1::IPluginCreatorInterface* const* getCreators(int32_t& count) {
  static txl::Creator creator;
  static nvinfer1::IPluginCreatorInterface* const creators[] = {&creator};
  count = 1;
  return creators;
}
#pragma GCC visibility pop
