// fused.bin, mapped. `txl_export/export/fused.py` writes it, and describes its layout.
#pragma once

#include <stdint.h>

#include "formats.h"
#include "kernels.h"

namespace txl {

// Each getter checks what it reads. After the first failure they give harmless values, and
// `status` has the error, so a loader can ask for everything and check once.
class PackedFile {
 public:
  // With `check`, it is first held to the checksum in the folder's manifest.
  txl_status open(const char* folder, bool check);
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

  char model_id[65] = "";  // what saved streams know the model by

 private:
  // Format 1 ended with a directory of these, sorted by name. For format 2 we make one.
  struct Entry {
    char name[68];
    uint32_t kind, rows, columns;
    uint64_t offset;  // or an integer's value
    uint64_t bytes;
  };
  txl_status check_against_manifest(const char* folder) const;
  txl_status list_tensors();
  void list_format_1();
  const Entry* find(const char* name) const;
  const char* contents(const Entry* entry, uint64_t bytes, const char* name);

  MappedFile file_;
  Array<Entry> listed_;
  const Entry* entries_ = nullptr;
  size_t count_ = 0;
  char scope_[32] = "";
  txl_status status_ = TXL_OK;
};

}  // namespace txl
