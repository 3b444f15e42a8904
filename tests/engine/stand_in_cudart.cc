// The CUDA runtime on host memory, enough for ONNX Runtime's real CUDA provider to place a graph
// and run it. Kernels do nothing, so only the traffic is real. Other calls succeed as empty stubs.
#include <cuda_runtime_api.h>

#include <cstdlib>
#include <cstring>

struct Traffic {
  size_t uploaded, downloaded, downloads;
} traffic;

static cudaError_t Allocate(void** pointer, size_t bytes) {
  *pointer = std::calloc(bytes + 256, 1);
  return cudaSuccess;
}

static cudaError_t Give(int* result, int value) {
  *result = value;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** pointer, size_t bytes) { return Allocate(pointer, bytes); }
cudaError_t cudaMallocHost(void** pointer, size_t bytes) { return Allocate(pointer, bytes); }
cudaError_t cudaHostAlloc(void** pointer, size_t bytes, unsigned) {
  return Allocate(pointer, bytes);
}
cudaError_t cudaGetDevice(int* device) { return Give(device, 0); }
cudaError_t cudaGetDeviceCount(int* count) { return Give(count, 1); }
cudaError_t cudaDriverGetVersion(int* version) { return Give(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int* version) { return Give(version, CUDART_VERSION); }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return Give(value, 8); }

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned) {
  return Allocate(reinterpret_cast<void**>(stream), 1);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* device, int) {
  *device = {};
  device->major = 8;
  device->warpSize = 32;
  device->multiProcessorCount = 84;
  device->maxThreadsPerBlock = device->maxThreadsPerMultiProcessor = 1024;
  device->sharedMemPerBlock = 48 * 1024;
  for (int axis = 0; axis < 3; ++axis) {
    device->maxGridSize[axis] = 65535;
    device->maxThreadsDim[axis] = 1024;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t bytes, cudaMemcpyKind kind) {
  if (kind == cudaMemcpyHostToDevice) traffic.uploaded += bytes;
  if (kind == cudaMemcpyDeviceToHost) traffic.downloaded += bytes, ++traffic.downloads;
  std::memmove(target, source, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t) {
  return cudaMemcpy(target, source, bytes, kind);
}
