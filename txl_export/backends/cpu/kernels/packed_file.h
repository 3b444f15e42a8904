// fused.bin, mapped. `txl_export/export/fused_file.py` writes it, and describes its layout.
#pragma once

#include <stdint.h>

#include "kernels.h"
#include "system.h"

namespace txl {

// Each getter checks what it reads. After the first failure they give harmless values, and
// `status` has the error, so a loader can ask for everything and check once.
class PackedFile {
 public:
  ~PackedFile();
  txl_status open(const char* folder);
  txl_status status() const { return status_; }

  // Later names are within "<kind>_<index>/", or at the top for a null kind.
  void enter(const char* kind, int index = 0);
  bool has(const char* name) const { return find(name); }
  int64_t integer(const char* name, int64_t low, int64_t high);
  // `count` floats, and zeros up to a multiple of 64.
  const float* floats(const char* name, int64_t count);
  const float* optional_floats(const char* name, int64_t count) {
    return has(name) ? floats(name, count) : nullptr;
  }
  // With the floats "<name>_bias", if there are any.
  Matrix matrix(const char* name, int rows, int columns);
  void require(bool holds, const char* name);
  // These bytes have been copied, and won't be read again.
  void discard(const void* data, size_t bytes) const;

 private:
  struct Entry;
  const Entry* find(const char* name) const;
  const char* contents(const Entry* entry, uint64_t bytes, const char* name);

  const char* data_ = nullptr;
  size_t size_ = 0;
  const Entry* entries_ = nullptr;
  size_t count_ = 0;
  char path_[4096] = "", scope_[32] = "";
  txl_status status_ = TXL_OK;
};

}  // namespace txl
