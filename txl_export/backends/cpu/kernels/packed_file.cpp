#include "packed_file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ && sizeof(size_t) == 8,
              "fused.bin is mapped as it lies, which takes a little-endian 64-bit machine");

namespace txl {
namespace {

constexpr uint32_t kVersion = 1, kFloats = 16, kInteger = 17;  // lower kinds are matrix formats
constexpr char kRemedy[] = "export the bundle again";

struct Header {
  char magic[8];
  uint32_t version, count;
  uint64_t directory;
};

}  // namespace

struct PackedFile::Entry {
  char name[68];
  uint32_t kind, rows, columns;
  uint64_t offset;  // or an integer's value
  uint64_t bytes;
};

PackedFile::~PackedFile() {
  if (data_) munmap(const_cast<char*>(data_), size_);
}

txl_status PackedFile::open(const char* folder) {
  if (size_t(snprintf(path_, sizeof path_, "%s/fused.bin", folder)) >= sizeof path_) {
    return fail(TXL_BAD_INPUT, "the bundle's path is too long; move the bundle");
  }
  const int file = ::open(path_, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (file < 0) {
    return fail(TXL_BAD_INPUT, "can't read %s: %s; check the path, or %s", path_, strerror(errno),
                kRemedy);
  }
  struct stat about;
  if (fstat(file, &about) == 0 && S_ISREG(about.st_mode) &&
      size_t(about.st_size) >= sizeof(Header)) {
    void* data = mmap(nullptr, about.st_size, PROT_READ, MAP_PRIVATE, file, 0);
    if (data == MAP_FAILED)
      status_ = fail(TXL_NO_MEMORY, "can't map %s: %s", path_, strerror(errno));
    if (data != MAP_FAILED) data_ = static_cast<char*>(data), size_ = about.st_size;
  }
  close(file);
  const Header* header = reinterpret_cast<const Header*>(data_);
  require(header && memcmp(header->magic, "TXLFUSED", 8) == 0 && header->version, "header");
  if (status_) return status_;
  if (header->version > kVersion) {
    return fail(TXL_BAD_INPUT,
                "%s has format version %u, and this release reads up to %u; upgrade txl-export",
                path_, header->version, kVersion);
  }
#ifdef __linux__
  madvise(const_cast<char*>(data_), size_, MADV_HUGEPAGE);
#endif
  const uint64_t start = header->directory;
  require(start % 64 == 0 && start <= size_ && size_ - start == header->count * sizeof(Entry),
          "directory");
  if (!status_) entries_ = reinterpret_cast<const Entry*>(data_ + start), count_ = header->count;
  return status_;
}

void PackedFile::enter(const char* kind, int index) {
  scope_[0] = 0;
  if (kind) snprintf(scope_, sizeof scope_, "%s_%d/", kind, index);
}

const PackedFile::Entry* PackedFile::find(const char* name) const {
  if (status_) return nullptr;
  char key[sizeof Entry::name] = {};
  snprintf(key, sizeof key, "%s%s", scope_, name);
  auto compare = [](const void* a, const void* b) { return memcmp(a, b, sizeof Entry::name); };
  return static_cast<const Entry*>(bsearch(key, entries_, count_, sizeof(Entry), compare));
}

void PackedFile::require(bool holds, const char* name) {
  if (holds || status_) return;
  status_ =
      fail(TXL_BAD_INPUT, "%s is truncated or altered (at %s%s); %s", path_, scope_, name, kRemedy);
}

const char* PackedFile::contents(const Entry* entry, uint64_t bytes, const char* name) {
  require(entry->bytes == bytes && entry->offset % 64 == 0 && entry->offset <= size_ &&
              bytes <= size_ - entry->offset,
          name);
  return status_ ? nullptr : data_ + entry->offset;
}

int64_t PackedFile::integer(const char* name, int64_t low, int64_t high) {
  const Entry* entry = find(name);
  const int64_t value = entry ? int64_t(entry->offset) : 0;
  require(entry && entry->kind == kInteger && low <= value && value <= high, name);
  return status_ ? low : value;
}

const float* PackedFile::floats(const char* name, int64_t count) {
  const Entry* entry = find(name);
  require(entry && entry->kind == kFloats, name);
  if (status_) return nullptr;
  return reinterpret_cast<const float*>(contents(entry, 4 * round_up(count, kStrip), name));
}

Matrix PackedFile::matrix(const char* name, int rows, int columns) {
  const Entry* entry = find(name);
  require(entry && entry->kind <= uint32_t(Format::kInt4) && entry->rows == uint32_t(rows) &&
              entry->columns == uint32_t(columns),
          name);
  if (status_) return {};
  auto beside = [&](const char* suffix, bool needed) {
    char other[sizeof Entry::name];
    snprintf(other, sizeof other, "%s_%s", name, suffix);
    return needed ? floats(other, columns) : optional_floats(other, columns);
  };
  const Format format = Format(entry->kind);
  return {contents(entry, ceil_div(columns, kStrip) * strip_bytes(format, rows), name),
          format,
          rows,
          columns,
          format == Format::kInt8 ? beside("scales", true) : nullptr,
          is_quantized(format) ? beside("sums", true) : nullptr,
          beside("bias", false)};
}

void PackedFile::discard(const void* data, size_t bytes) const {
  const int page = int(sysconf(_SC_PAGESIZE));
  const uintptr_t start = round_up(uintptr_t(data), page),
                  end = (uintptr_t(data) + bytes) / page * page;
  if (start < end) madvise(reinterpret_cast<void*>(start), end - start, MADV_DONTNEED);
}

}  // namespace txl
