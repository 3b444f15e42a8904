// Greedy generation from an engine, with no Python. It takes ids, and prints the ids that follow.
//
//   c++ -std=c++17 generate.cc -I/usr/local/cuda/include -L/usr/local/cuda/lib64 -lnvinfer -lcudart
//   ./a.out ENGINE_FOLDER 80 114 105 110 99 101
#include <NvInferRuntime.h>
#include <cuda_runtime_api.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <iterator>
#include <map>
#include <memory>
#include <string>
#include <vector>

using namespace nvinfer1;

constexpr size_t kNewTokens = 64;

void Check(bool succeeded, const std::string& action) {
  if (succeeded) return;
  std::cerr << "Error: can't " << action << "\n";
  std::exit(1);
}

void Check(cudaError_t status) {
  Check(status == cudaSuccess, std::string("use the GPU: ") + cudaGetErrorString(status));
}

struct Logger : ILogger {
  void log(Severity severity, const char* message) noexcept override {
    if (severity <= Severity::kWARNING) std::cerr << message << "\n";
  }
};

// Room for one row of one token. No element is wider than 8 bytes, and zeros are a fresh stream.
void* Zeros(const Dims& shape) {
  size_t bytes = 8;
  for (int i = 0; i < shape.nbDims; ++i) bytes *= static_cast<size_t>(std::abs(shape.d[i]));
  void* buffer = nullptr;
  Check(cudaMalloc(&buffer, bytes));
  Check(cudaMemset(buffer, 0, bytes));
  return buffer;
}

int main(int count, char** arguments) {
  Check(count > 2, "run without an engine folder and at least one id");
  const std::filesystem::path folder = arguments[1], library = folder / "libtxl_plugin.so";
  std::vector<int64_t> ids;
  for (int i = 2; i < count; ++i) ids.push_back(std::atoll(arguments[i]));

  Logger logger;
  const std::unique_ptr<IRuntime> runtime(createInferRuntime(logger));
  Check(runtime != nullptr, "start TensorRT");
  const bool plugin = std::filesystem::exists(library);
  Check(!plugin || runtime->getPluginRegistry().loadLibrary(library.c_str()), "load the plugin");
  std::ifstream file(folder / "model.engine", std::ios::binary);
  const std::vector<char> plan(std::istreambuf_iterator<char>(file), {});
  const std::unique_ptr<ICudaEngine> engine(
      runtime->deserializeCudaEngine(plan.data(), plan.size()));
  Check(engine != nullptr, "load model.engine");
  const std::unique_ptr<IExecutionContext> context(engine->createExecutionContext());
  Check(context != nullptr, "create an execution context");

  std::map<std::string, void*> buffers;
  for (int i = 0; i < engine->getNbIOTensors(); ++i) {
    const char* name = engine->getIOTensorName(i);
    Dims shape = engine->getTensorShape(name);
    std::replace(shape.d, shape.d + shape.nbDims, -1, 1);  // batch and length
    if (engine->getTensorIOMode(name) == TensorIOMode::kINPUT) context->setInputShape(name, shape);
    buffers[name] = Zeros(shape);
  }
  Check(buffers.count("tokens") && buffers.count("log_probs"), "generate with this kind of model");
  for (auto& [name, buffer] : buffers) {  // the plugin updates its memories in place
    if (plugin && name.rfind("mem_", 0) == 0) buffers.at("new_" + name) = buffer;
  }
  const int64_t length = 1, vocabulary = engine->getTensorShape("log_probs").d[2];
  Check(cudaMemcpy(buffers["lengths"], &length, sizeof length, cudaMemcpyHostToDevice));

  std::vector<float> log_probs(static_cast<size_t>(vocabulary));
  for (size_t at = 0, end = ids.size() + kNewTokens; ids.size() < end; ++at) {
    Check(0 <= ids[at] && ids[at] < vocabulary, "read an id outside the vocabulary");
    Check(cudaMemcpy(buffers["tokens"], &ids[at], sizeof ids[at], cudaMemcpyHostToDevice));
    for (const auto& [name, buffer] : buffers) context->setTensorAddress(name.c_str(), buffer);
    Check(context->enqueueV3(nullptr), "run a step");
    Check(cudaMemcpy(log_probs.data(), buffers["log_probs"], log_probs.size() * sizeof(float),
                     cudaMemcpyDeviceToHost));
    for (auto& [name, buffer] : buffers) {  // each output new_X is the next step's X
      if (buffers.count("new_" + name)) std::swap(buffer, buffers["new_" + name]);
    }
    if (at + 1 == ids.size()) {
      ids.push_back(std::max_element(log_probs.begin(), log_probs.end()) - log_probs.begin());
      std::cout << ids.back() << " " << std::flush;
    }
  }
  std::cout << "\n";
}
