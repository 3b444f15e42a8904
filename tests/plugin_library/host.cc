// Plays TensorRT's part for two layers: host PROGRAM, and on each line of standard input a step's
// batch, length, slot count, workspace, stream and operands. With LIBRARY defined, it goes through
// that plugin library's TensorRT interfaces; otherwise it calls the launcher itself.
#include <cassert>
#include <fstream>
#include <iostream>
#include <iterator>

#include "launcher.h"

using namespace txl;

#ifdef LIBRARY
#include <NvInferRuntime.h>
#include <dlfcn.h>

using namespace nvinfer1;

class Layer {
 public:
  explicit Layer(const std::string& bytes) {
    using GetCreators = IPluginCreatorInterface* const*(int32_t&);
    int32_t count = 0;
    void* found = dlsym(dlopen(LIBRARY, RTLD_NOW), "getCreators");
    auto* creator =
        static_cast<IPluginCreatorV3One*>(*reinterpret_cast<GetCreators*>(found)(count));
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
      assert(build->getAliasedInput(0) == -1);
      assert(build->getAliasedInput(1) == (in_place ? kKeyRing : -1));
      assert(build->getAliasedInput(2) == (in_place ? kValueRing : -1));
    }
    // Serialized, deserialized and attached, each from the one before, which then goes.
    plugin_.reset(
        creator->createPlugin("layer", Runtime()->getFieldsToSerialize(), TensorRTPhase::kRUNTIME));
    plugin_.reset(Runtime()->attachToContext(nullptr));
  }

  void Enqueue(const Step& step) {
    PluginTensorDesc shapes[kInputCount] = {};
    shapes[kQuery].dims = Dims{2, {step.batch, step.length}};
    shapes[kKeyRing].dims = Dims{1, {step.slot_count}};
    std::vector<void*> operands;
    for (const auto address : step.operands) operands.push_back(reinterpret_cast<void*>(address));
    if (Runtime()->enqueue(shapes, nullptr, &operands[0], &operands[kInputCount],
                           reinterpret_cast<void*>(step.workspace), cudaStream_t(step.stream))) {
      throw std::runtime_error("enqueue failed");
    }
  }

 private:
  IPluginV3OneRuntime* Runtime() {
    return static_cast<IPluginV3OneRuntime*>(
        plugin_->getCapabilityInterface(PluginCapabilityType::kRUNTIME));
  }

  std::unique_ptr<IPluginV3> plugin_;
};
#else
struct Layer {
  explicit Layer(const std::string& bytes)
      : launcher(Launcher::For(std::make_shared<const Program>(bytes))) {}
  void Enqueue(const Step& step) { launcher->Enqueue(step); }

  std::shared_ptr<const Launcher> launcher;
};
#endif

int main(int, char** arguments) try {
  std::ifstream file(arguments[1], std::ios::binary);
  const std::string bytes(std::istreambuf_iterator<char>(file), {});
  Layer layers[] = {Layer(bytes), Layer(bytes)};
  Step step;
  size_t stream, turn = 0;
  while (std::cin >> step.batch >> step.length >> step.slot_count >> step.workspace >> stream) {
    step.stream = reinterpret_cast<Handle>(stream);
    for (auto& operand : step.operands) std::cin >> operand;
    layers[turn++ % 2].Enqueue(step);
  }
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 2;
}
