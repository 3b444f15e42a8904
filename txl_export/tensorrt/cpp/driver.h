// The few CUDA driver calls that the plugin makes. They are looked up on first use, so that the
// library compiles, and builds engines, on a machine that has no driver.
#pragma once

#include <cstddef>
#include <cstdint>

namespace txl {

using Handle = void*;  // a context, a module, a function or a stream
using DevicePointer = uint64_t;

struct Driver {
  // Throws std::runtime_error where there is no driver.
  static const Driver& Get();

  // Throws std::runtime_error, with the status's name, unless it is success.
  void Check(int status, const char* action) const;

  static constexpr int kMultiprocessorCount = 16;   // a CUdevice_attribute
  static constexpr int kMaxDynamicSharedBytes = 8;  // a CUfunction_attribute

  int (*get_error_name)(int status, const char** name);
  int (*current_context)(Handle* context);
  int (*current_device)(int* device);
  int (*device_attribute)(int* value, int attribute, int device);
  int (*load_module)(Handle* module, const void* image);
  int (*unload_module)(Handle module);
  int (*module_function)(Handle* function, Handle module, const char* name);
  int (*set_function_attribute)(Handle function, int attribute, int value);
  int (*copy)(DevicePointer target, DevicePointer source, size_t bytes, Handle stream);
  int (*launch)(Handle function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                Handle stream, void** parameters, void** extra);
};

}  // namespace txl
