// Plays TensorRT's part for the C++ plugin, inside the process that holds the simulator. With SHELL
// defined it goes through the plugin's TensorRT interfaces; otherwise it calls the launcher itself.
#include <dlfcn.h>

#include <cassert>
#include <stdexcept>

#include "launcher.h"

using namespace txl;

// The linker sends the plugin's search for libcuda here.
extern "C" void* __real_dlopen(const char* name, int flags);
extern "C" void* __wrap_dlopen(const char* name, int flags) {
  return __real_dlopen(std::string(name) == "libcuda.so.1" ? DRIVER : name, flags);
}

#ifdef SHELL
#include <NvInferRuntime.h>

using namespace nvinfer1;

extern "C" IPluginCreatorInterface* const* getCreators(int32_t& count);

class Layer {
 public:
  explicit Layer(std::string_view bytes) : program_(bytes) {
    int32_t count = 0;
    auto* creator = static_cast<IPluginCreatorV3One*>(*getCreators(count));
    int64_t in_place = 0;
    const PluginField given[] = {
        {"program", bytes.data(), PluginFieldType::kINT8, int32_t(bytes.size())},
        {"in_place", &in_place, PluginFieldType::kINT64, 1}};
    PluginFieldCollection fields;
    fields.nbFields = 2;
    fields.fields = given;
    for (; in_place < 2; ++in_place) {
      plugin_.reset(creator->createPlugin("layer", &fields, TensorRTPhase::kBUILD));
      auto* build = static_cast<IPluginV3OneBuildV2*>(
          plugin_->getCapabilityInterface(PluginCapabilityType::kBUILD));
      for (size_t i = 0; i < program_.outputs.size(); ++i) {
        const int32_t aliased = in_place && i ? int32_t(program_.outputs[i]) : -1;
        assert(build->getAliasedInput(int32_t(i)) == aliased);
      }
    }
    // Serialized, deserialized and attached, each from the one before, which then goes.
    plugin_.reset(
        creator->createPlugin("layer", Runtime()->getFieldsToSerialize(), TensorRTPhase::kRUNTIME));
    plugin_.reset(Runtime()->attachToContext(nullptr));
  }

  void Enqueue(const Step& step) {
    PluginTensorDesc shapes[kMostOperands] = {};
    void* operands[kMostOperands];
    for (size_t i = 0; i < kMostOperands; ++i) {
      const auto [a, b, c, d] = step.shapes[i];
      shapes[i].dims = Dims{4, {a, b, c, d}};
      operands[i] = reinterpret_cast<void*>(step.addresses[i]);
    }
    if (Runtime()->enqueue(shapes, nullptr, operands, operands + program_.input_types.size(),
                           reinterpret_cast<void*>(step.workspace), cudaStream_t(step.stream))) {
      throw std::runtime_error("enqueue failed");
    }
  }

 private:
  IPluginV3OneRuntime* Runtime() {
    return static_cast<IPluginV3OneRuntime*>(
        plugin_->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
  }

  Program program_;
  std::unique_ptr<IPluginV3> plugin_;
};
#else
struct Layer {
  explicit Layer(std::string_view bytes)
      : launcher(Launcher::For(std::make_shared<const Program>(bytes))) {}
  void Enqueue(const Step& step) { launcher->Enqueue(step); }

  std::shared_ptr<const Launcher> launcher;
};
#endif

// Makes two layers of one program, and runs the second. Returns an error's message, if there is
// one.
extern "C" const char* Run(const char* bytes, size_t count, const Step* step) try {
  Layer layers[] = {Layer({bytes, count}), Layer({bytes, count})};
  layers[1].Enqueue(*step);
  return nullptr;
} catch (const std::exception& error) {
  static std::string message;
  return (message = error.what()).c_str();
}
