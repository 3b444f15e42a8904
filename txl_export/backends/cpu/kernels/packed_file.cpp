#include "packed_file.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace txl {
namespace {

constexpr uint32_t kFloats = 16, kInteger = 17, kUnknown = 18;  // lower kinds are matrix formats
constexpr int64_t kVersion = 2;
constexpr char kRemedy[] = "export the bundle again";

int by_name(const void* a, const void* b) { return memcmp(a, b, 68); }

uint32_t kind_of(Json tensor) {
  constexpr const char* kTypes[] = {"F32", "F16", "BF16", "I8", "U8"};  // in the order of Format
  for (uint32_t kind = 0; kind <= uint32_t(Format::kInt4); ++kind) {
    if (tensor["dtype"].is(kTypes[kind])) return kind;
  }
  return kUnknown;
}

}  // namespace

txl_status PackedFile::open(const char* folder, bool check) {
  TXL_TRY(file_.open(folder, "fused.bin"));
  if (check) TXL_TRY(check_against_manifest(folder));
#ifdef __linux__
  madvise(const_cast<char*>(file_.data), file_.size, MADV_HUGEPAGE);
#endif
  if (file_.size < 24 || memcmp(file_.data, "TXLFUSED\1\0\0\0", 12) != 0) return list_tensors();
  list_format_1();
  return status_;
}

txl_status PackedFile::check_against_manifest(const char* folder) const {
  MappedFile manifest;
  TXL_TRY(manifest.open(folder, "manifest.json"));
  char found[65];
  sha256(file_.data, file_.size, found);
  const char* const start =
      manifest.data ? static_cast<const char*>(memchr(manifest.data, '{', manifest.size)) : nullptr;
  Json text = start ? Json{start, manifest.data + manifest.size} : Json{};
  if (text.take()["files"]["fused.bin"]["sha256"].is(found)) return TXL_OK;
  return fail(
      TXL_BAD_INPUT,
      "%s is truncated or altered: its checksum isn't the manifest's; copy both again, or %s",
      file_.path, kRemedy);
}

txl_status PackedFile::list_tensors() {
  const Safetensors tensors(file_.data, file_.size);
  const Json model = tensors.metadata["model"];
  int64_t version;
  require(tensors.metadata["version"].integer(version) && model.size() == 64, "header");
  TXL_TRY(status());
  if (version > kVersion) {
    return fail(TXL_BAD_INPUT, "%s has format version %" PRId64 "; upgrade txl-export", file_.path,
                version);
  }
  memcpy(model_id, model.start, model.size());
  TXL_TRY(listed_.reserve(tensors.header.size() / 4));
  for (Json members : {tensors.header.inside(), tensors.metadata.inside()}) {
    while (members) {
      const Json name = members.take(), value = members.take();
      if (!name || !value || name.size() >= sizeof Entry::name) continue;
      Entry& entry = listed_[count_++];
      memcpy(entry.name, name.start, name.size());
      if (int64_t number; value.integer(number)) {
        entry.kind = kInteger, entry.offset = number;
        continue;
      }
      const Json tensor = *value.start == '{' ? value : tensors.header.member(value);  // or a tie
      const Json bytes = tensors.contents(tensor);
      entry.kind = bytes ? kind_of(tensor) : kUnknown;
      if (bytes) entry.offset = bytes.start - file_.data, entry.bytes = bytes.size();
    }
  }
  std::sort(listed_.data(), listed_.data() + count_,
            [](const Entry& a, const Entry& b) { return by_name(&a, &b) < 0; });
  entries_ = listed_.data();
  return TXL_OK;
}

void PackedFile::list_format_1() {
  uint32_t count;
  uint64_t start;
  memcpy(&count, file_.data + 12, sizeof count);
  memcpy(&start, file_.data + 16, sizeof start);
  require(start % 64 == 0 && start <= file_.size && file_.size - start == count * sizeof(Entry),
          "directory");
  if (!status_) entries_ = reinterpret_cast<const Entry*>(file_.data + start), count_ = count;
  snprintf(model_id, sizeof model_id, "%" PRId64, integer("identity", INT64_MIN, INT64_MAX));
}

void PackedFile::enter(const char* kind, int index) {
  scope_[0] = 0;
  if (kind) snprintf(scope_, sizeof scope_, "%s_%d/", kind, index);
}

const PackedFile::Entry* PackedFile::find(const char* name) const {
  if (status_) return nullptr;
  char key[sizeof Entry::name] = {};
  snprintf(key, sizeof key, "%s%s", scope_, name);
  return static_cast<const Entry*>(bsearch(key, entries_, count_, sizeof(Entry), by_name));
}

void PackedFile::require(bool holds, const char* name) {
  if (holds || status_) return;
  status_ = fail(TXL_BAD_INPUT, "%s is truncated or altered (at %s%s); %s", file_.path, scope_,
                 name, kRemedy);
}

const char* PackedFile::contents(const Entry* entry, uint64_t bytes, const char* name) {
  require(entry->bytes == bytes && entry->offset % 64 == 0 && entry->offset <= file_.size &&
              bytes <= file_.size - entry->offset,
          name);
  return status_ ? nullptr : file_.data + entry->offset;
}

int64_t PackedFile::integer(const char* name, int64_t low, int64_t high) {
  const Entry* entry = find(name);
  const int64_t value = entry ? int64_t(entry->offset) : 0;
  require(entry && entry->kind == kInteger && low <= value && value <= high, name);
  return status_ ? low : value;
}

const float* PackedFile::floats(const char* name, int64_t count) {
  const Entry* entry = find(name);
  require(entry && (entry->kind == kFloats || entry->kind == uint32_t(Format::kFloat32)), name);
  if (status_) return nullptr;
  return reinterpret_cast<const float*>(contents(entry, 4 * round_up(count, kStrip), name));
}

Matrix PackedFile::matrix(const char* name, int rows, int columns) {
  const Entry* entry = find(name);
  require(entry && entry->kind <= uint32_t(Format::kInt4), name);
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
