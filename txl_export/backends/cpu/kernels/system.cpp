#include "system.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

namespace txl {
namespace {

thread_local char message[512];

constexpr int kCollapse = 25;  // MADV_COLLAPSE, which older headers lack

}  // namespace

txl_status fail(txl_status status, const char* format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vsnprintf(message, sizeof message, format, arguments);
  va_end(arguments);
  return status;
}

txl_status Pages::reserve(size_t bytes) {
  if (bytes <= size_) return TXL_OK;
#ifdef __SANITIZE_ADDRESS__  // it guards only what malloc gives
  void* data = nullptr;
  const bool failed = posix_memalign(&data, 64, bytes) != 0;
  if (!failed) memset(data, 0, bytes);
#else
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const bool failed = data == MAP_FAILED;
#endif
  if (failed) return fail(TXL_NO_MEMORY, "%zu more bytes of memory can't be had", bytes);
  release();
  data_ = static_cast<char*>(data), size_ = bytes;
  return TXL_OK;
}

void Pages::prefer_huge_pages([[maybe_unused]] bool written_already) {
#if defined(__linux__) && !defined(__SANITIZE_ADDRESS__)
  madvise(data_, size_, MADV_HUGEPAGE);
  if (written_already) madvise(data_, size_, kCollapse);
#endif
}

void Pages::avoid_huge_pages() {
#if defined(__linux__) && !defined(__SANITIZE_ADDRESS__)
  madvise(data_, size_, MADV_NOHUGEPAGE);
#endif
}

void Pages::release() {
#ifdef __SANITIZE_ADDRESS__
  free(data_);
#else
  if (data_) munmap(data_, size_);
#endif
}

}  // namespace txl

const char* txl_error() { return txl::message; }
