#include "driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace txl {
namespace {

template <typename Function>
void Find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  if (!function) {
    throw std::runtime_error(std::string("the NVIDIA driver has no ") + name + "; upgrade it");
  }
}

Driver Open() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) {
    throw std::runtime_error("this machine has no NVIDIA driver; use one with an NVIDIA GPU");
  }
  Driver driver{};
  Find(library, "cuGetErrorName", driver.get_error_name);
  Find(library, "cuCtxGetCurrent", driver.current_context);
  Find(library, "cuCtxGetDevice", driver.current_device);
  Find(library, "cuDeviceGetAttribute", driver.device_attribute);
  Find(library, "cuModuleLoadData", driver.load_module);
  Find(library, "cuModuleUnload", driver.unload_module);
  Find(library, "cuModuleGetFunction", driver.module_function);
  Find(library, "cuFuncSetAttribute", driver.set_function_attribute);
  Find(library, "cuMemcpyDtoDAsync_v2", driver.copy);
  Find(library, "cuLaunchKernel", driver.launch);
  return driver;
}

}  // namespace

const Driver& Driver::Get() {
  static const Driver driver = Open();
  return driver;
}

void Driver::Check(int status, const char* action) const {
  if (status == 0) return;
  const char* name = nullptr;
  get_error_name(status, &name);
  throw std::runtime_error(std::string(action) + " failed with " +
                           (name ? name : std::to_string(status)) + "; run: txl-export doctor");
}

}  // namespace txl
