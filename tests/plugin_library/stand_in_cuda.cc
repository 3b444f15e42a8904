// A libcuda.so.1 that prints each call. Compiling it against cuda.h gives it the real names and
// signatures. It takes the widths of a kernel's parameters from the PTX, as the driver does.
#include <cuda.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#include "driver.h"

static_assert(txl::Driver::kMultiprocessorCount == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(txl::Driver::kMaxDynamicSharedBytes ==
              CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);

struct CUfunc_st {
  std::string image, name;
  std::vector<size_t> widths;
  unsigned shared_limit = 48 * 1024;
};
struct CUmod_st {
  CUfunc_st function;
};

CUresult cuGetErrorName(CUresult status, const char** name) {
  *name = status == CUDA_ERROR_LAUNCH_FAILED ? "CUDA_ERROR_LAUNCH_FAILED" : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(1);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  *device = 3;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  *value = std::atoi(std::getenv("MULTIPROCESSORS"));
  const bool known = device == 3 && attribute == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
  return known ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  const bool cubin = std::memcmp(image, "\177ELF", 4) == 0;
  if (cubin && !std::getenv("CUBIN_FITS")) return CUDA_ERROR_NO_BINARY_FOR_GPU;
  *module = new CUmod_st;
  if (!cubin) (*module)->function.image = static_cast<const char*>(image);
  std::printf("load %s\n", cubin ? "cubin" : "ptx");
  return CUDA_SUCCESS;
}

CUresult cuModuleUnload(CUmodule module) {
  delete module;
  std::puts("unload");
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* result, CUmodule module, const char* name) {
  CUfunc_st& function = *(*result = &module->function);
  const std::string& ptx = function.image;
  function.name = name;
  if (ptx.empty()) return CUDA_SUCCESS;
  size_t at = ptx.find(".entry " + function.name + "(");
  if (at == std::string::npos) return CUDA_ERROR_NOT_FOUND;
  for (const size_t end = ptx.find(')', at); (at = ptx.find(".param .", at + 1)) < end;) {
    function.widths.push_back(std::stoul(ptx.substr(at + 9, 2)) / 8);  // such as .param .u32
  }
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  function->shared_limit = static_cast<unsigned>(value);
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  std::printf("copy %llu %llu %zu %zu\n", target, source, bytes, reinterpret_cast<size_t>(stream));
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned x, unsigned y, unsigned z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared_bytes, CUstream stream,
                        void** parameters, void** extra) {
  if (std::getenv("LAUNCH_FAILS")) return CUDA_ERROR_LAUNCH_FAILED;
  if (shared_bytes > function->shared_limit || extra) return CUDA_ERROR_INVALID_VALUE;
  std::printf("launch %s %u %u %u %u %u %u %u %zu", function->name.c_str(), x, y, z, block_x,
              block_y, block_z, shared_bytes, reinterpret_cast<size_t>(stream));
  for (const size_t width : function->widths) {
    unsigned long long value = 0;
    std::memcpy(&value, *parameters++, width);
    std::printf(" %llu", value);
  }
  std::puts("");
  return CUDA_SUCCESS;
}
