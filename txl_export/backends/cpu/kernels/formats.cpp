#include "formats.h"

#include <errno.h>
#include <fcntl.h>
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8,
              "files are mapped as they lie, which takes a little-endian 64-bit machine");

namespace txl {

Json Json::take() {
  auto separates = [](char c) { return c == ',' || c == ':' || uint8_t(c) <= ' '; };
  while (start < end && separates(*start)) ++start;
  const char* const first = start;
  bool quoted = false;
  for (int64_t depth = 0; start < end && (quoted || depth || !separates(*start)); ++start) {
    if (quoted && *start == '\\' && start + 1 < end) {
      ++start;
    } else if (*start == '"') {
      quoted = !quoted;
    } else if (!quoted) {
      depth += (*start == '{' || *start == '[') - (*start == '}' || *start == ']');
    }
  }
  const Json value{first, start};
  return value && *first == '"' ? value.inside() : value;
}

Json Json::member(Json key) const {
  for (Json rest = inside(); rest && key;) {
    const Json name = rest.take(), value = rest.take();
    if (name.size() == key.size() && memcmp(name.start, key.start, key.size()) == 0) return value;
  }
  return {};
}

Json Json::operator[](const char* key) const { return member({key, key + strlen(key)}); }

bool Json::is(const char* text) const {
  return *this && size() == strlen(text) && memcmp(start, text, size()) == 0;
}

bool Json::integer(int64_t& value) const {
  value = 0;
  for (const char* digit = start; digit < end; ++digit) {
    if (*digit < '0' || *digit > '9' || size() > 18) return false;
    value = 10 * value + (*digit - '0');
  }
  return bool(*this);
}

Safetensors::Safetensors(const char* file, size_t size) {
  uint64_t length;
  if (size < sizeof length) return;
  memcpy(&length, file, sizeof length);
  if (length > size - sizeof length) return;
  data_ = {file + sizeof length + length, file + size};
  header = Json{file + sizeof length, data_.start}.take();
  metadata = header["__metadata__"];
}

Json Safetensors::contents(Json tensor) const {
  Json offsets = tensor["data_offsets"].inside();
  int64_t start, end;
  const bool fits = offsets.take().integer(start) && offsets.take().integer(end) && start <= end &&
                    size_t(end) <= data_.size();
  return fits ? Json{data_.start + start, data_.start + end} : Json{};
}

MappedFile::~MappedFile() {
  if (data) munmap(const_cast<char*>(data), size);
}

txl_status MappedFile::open(const char* folder, const char* name) {
  if (size_t(snprintf(path, sizeof path, "%s/%s", folder, name)) >= sizeof path) {
    return fail(TXL_BAD_INPUT, "the bundle's path is too long; move the bundle");
  }
  const int file = ::open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) {
    return fail(TXL_BAD_INPUT, "can't read %s: %s; check the path, or export the bundle again",
                path, strerror(errno));
  }
  txl_status status = TXL_OK;
  struct stat about;
  if (fstat(file, &about) == 0 && S_ISREG(about.st_mode) && about.st_size) {
    void* mapped = mmap(nullptr, about.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (mapped == MAP_FAILED)
      status = fail(TXL_NO_MEMORY, "can't map %s: %s", path, strerror(errno));
    if (mapped != MAP_FAILED) data = static_cast<char*>(mapped), size = about.st_size;
  }
  close(file);
  return status;
}

uint32_t crc32(const char* data, size_t bytes, uint32_t so_far) {
  uint32_t table[256], crc = ~so_far;
  for (uint32_t i = 0; i < 256; ++i) {
    table[i] = i;
    for (int bit = 0; bit < 8; ++bit) table[i] = table[i] >> 1 ^ (table[i] & 1) * 0xedb88320;
  }
  for (size_t i = 0; i < bytes; ++i) crc = crc >> 8 ^ table[uint8_t(crc ^ data[i])];
  return ~crc;
}

// As FIPS 180-4 gives it. Its constants are the fractions of the first primes' roots.
void sha256(const char* data, size_t bytes, char hex[65]) {
  uint32_t state[8], constants[64];
  for (int prime = 2, found = 0; found < 64; ++prime) {
    int divisor = 2;
    while (prime % divisor) ++divisor;
    if (divisor < prime) continue;
    if (found < 8) state[found] = uint32_t(uint64_t(sqrt(prime) * 0x1p32));
    constants[found++] = uint32_t(uint64_t(cbrt(prime) * 0x1p32));
  }
  auto rotate = [](uint32_t x, int by) { return x >> by | x << (32 - by); };
  auto absorb = [&](const char* block) {
    uint32_t w[64];
    memcpy(w, block, 64);
    auto [a, b, c, d, e, f, g, h] = state;
    for (int t = 0; t < 64; ++t) {
      if (t < 16) {
        w[t] = __builtin_bswap32(w[t]);
      } else {
        const uint32_t x = w[t - 15], y = w[t - 2];
        w[t] = w[t - 16] + (rotate(x, 7) ^ rotate(x, 18) ^ x >> 3) + w[t - 7] +
               (rotate(y, 17) ^ rotate(y, 19) ^ y >> 10);
      }
      const uint32_t first = h + (rotate(e, 6) ^ rotate(e, 11) ^ rotate(e, 25)) +
                             ((e & f) ^ (~e & g)) + constants[t] + w[t];
      const uint32_t second =
          (rotate(a, 2) ^ rotate(a, 13) ^ rotate(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
      h = g, g = f, f = e, e = d + first, d = c, c = b, b = a, a = first + second;
    }
    const uint32_t added[] = {a, b, c, d, e, f, g, h};
    for (int i = 0; i < 8; ++i) state[i] += added[i];
  };
  const size_t rest = bytes % 64, padded = rest < 56 ? 64 : 128;
  for (size_t at = 0; at + 64 <= bytes; at += 64) absorb(data + at);
  char last[128] = {};
  if (rest) memcpy(last, data + bytes - rest, rest);
  last[rest] = char(0x80);
  const uint64_t bits = __builtin_bswap64(8 * bytes);
  memcpy(last + padded - 8, &bits, 8);
  for (size_t at = 0; at < padded; at += 64) absorb(last + at);
  for (int i = 0; i < 8; ++i) snprintf(hex + 8 * i, 9, "%08x", state[i]);
}

}  // namespace txl
