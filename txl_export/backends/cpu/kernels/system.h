// Errors and allocation. The library uses no exceptions, so it needs no C++ run time.
#pragma once

#include <stddef.h>

#include "../txl.h"

namespace txl {

// Records this thread's message, and returns `status`.
__attribute__((format(printf, 2, 3))) txl_status fail(txl_status status, const char* format, ...);

#define TXL_TRY(call)                                \
  do {                                               \
    if (txl_status status_ = (call)) return status_; \
  } while (false)

// Zeroed memory from the system, which takes no room until it is written.
class Pages {
 public:
  Pages() = default;
  Pages(const Pages&) = delete;
  Pages& operator=(const Pages&) = delete;
  ~Pages() { release(); }

  // Growing loses the contents.
  txl_status reserve(size_t bytes);
  // For memory that is about to be used in full: the prefetcher stops at the edge of a page.
  void prefer_huge_pages(bool written_already = false);
  void avoid_huge_pages();

  char* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  void release();

  char* data_ = nullptr;
  size_t size_ = 0;
};

// For types whose zero bytes are a valid value.
template <class T>
class Array : public Pages {
 public:
  txl_status reserve(size_t count) { return Pages::reserve(count * sizeof(T)); }
  T* data() const { return reinterpret_cast<T*>(Pages::data()); }
  T& operator[](size_t index) const { return data()[index]; }
};

}  // namespace txl
