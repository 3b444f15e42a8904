// What the library needs of JSON, safetensors and checksums. It links to no other library.
#pragma once

#include <stdint.h>

#include "system.h"

namespace txl {

// A JSON value's text, which is empty if there is no such value. Nothing reads outside it.
struct Json {
  const char *start = nullptr, *end = nullptr;

  explicit operator bool() const { return start < end; }
  size_t size() const { return end - start; }
  // Takes the next string, number or bracketed value off the front. Strings lose their quotes.
  Json take();
  Json inside() const { return size() >= 2 ? Json{start + 1, end - 1} : Json{}; }
  Json member(Json key) const;
  Json operator[](const char* key) const;
  bool is(const char* text) const;
  bool integer(int64_t& value) const;
};

class Safetensors {
 public:
  Safetensors(const char* file, size_t size);
  // A tensor's bytes, given its value in the header. The start is null unless they are in the file.
  Json contents(Json tensor) const;

  Json header, metadata;

 private:
  Json data_;
};

// A file's bytes, mapped for reading.
struct MappedFile {
  ~MappedFile();
  txl_status open(const char* folder, const char* name);

  const char* data = nullptr;
  size_t size = 0;
  char path[4096] = "";
};

uint32_t crc32(const char* data, size_t bytes, uint32_t so_far);
void sha256(const char* data, size_t bytes, char hex[65]);

}  // namespace txl
