#include "program.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace txl {
namespace {

constexpr std::string_view kMagic = "TXLPROG2";
constexpr size_t kWord = 8;
constexpr int64_t kLargestCount = INT32_MAX, kLargestSize = int64_t{1} << 40;

constexpr std::array<std::string_view, kVariantCount> kVariantNames = {"wide", "narrow", "merge"};
// clang-format off
constexpr std::array<std::string_view, kOperandCount> kOperandNames = {
    "query", "key", "value", "key_ring", "value_ring", "positions", "position_bias",
    "lengths", "seen", "slots",
    "attended", "new_key_ring", "new_value_ring",
    "partials", "unused",
    "length", "n_slots", "splits"};
// clang-format on

void Require(bool holds, const char* problem) {
  if (!holds) {
    throw std::runtime_error(std::string("the engine's kernels ") + problem +
                             "; build the engine and this library with one release of txl-export");
  }
}

template <size_t N>
size_t IndexOf(std::string_view name, const std::array<std::string_view, N>& names) {
  const auto found = std::find(names.begin(), names.end(), name);
  Require(found != names.end(), "use a name that this library doesn't know");
  return static_cast<size_t>(found - names.begin());
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  std::string_view Bytes(size_t count) {
    Require(count <= rest_.size(), "are cut short");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  int64_t Word(int64_t low, int64_t high = kLargestCount) {
    int64_t word;
    std::memcpy(&word, Bytes(kWord).data(), kWord);  // every CUDA host is little-endian
    Require(low <= word && word <= high, "hold a size that is out of range");
    return word;
  }

  std::string_view String() {
    const auto length = static_cast<size_t>(Word(0));
    return Bytes(length + kWord - length % kWord).substr(0, length);
  }

 private:
  std::string_view rest_;
};

Kernel ReadKernel(Reader& reader) {
  Kernel kernel;
  kernel.name = reader.String();
  reader.Word(0);  // the chip: the driver itself says whether the cubin fits
  kernel.threads = static_cast<unsigned>(reader.Word(1));
  kernel.shared_bytes = static_cast<unsigned>(reader.Word(0));
  for (int64_t left = reader.Word(0, kMostParameters); left > 0; --left) {
    const auto operand = static_cast<Operand>(IndexOf(reader.String(), kOperandNames));
    Require(reader.String() == (operand < kLength ? "pointer" : "int32"), "take an unknown type");
    kernel.parameters.push_back(operand);
  }
  kernel.cubin = reader.String();
  kernel.ptx = reader.String();
  return kernel;
}

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

}  // namespace

Program::Program(std::string_view bytes) : packed(bytes) {
  Reader reader(bytes);
  Require(reader.Bytes(kMagic.size()) == kMagic, "are in another format");
  element_type = reader.Word(1);
  slot_bytes = reader.Word(1, kLargestSize);
  schedule = {reader.Word(1), reader.Word(0), reader.Word(1), reader.Word(1),
              reader.Word(1), reader.Word(1), reader.Word(1), reader.Word(0, kLargestSize)};
  for (int64_t left = reader.Word(0); left > 0; --left) {
    const size_t variant = IndexOf(reader.String(), kVariantNames);
    kernels[variant] = ReadKernel(reader);
  }
  for (const Kernel& kernel : kernels) Require(kernel.threads > 0, "are not all there");
}

Plan Schedule::For(int64_t batch, int64_t length, int64_t multiprocessors) const {
  const int64_t wide_tiles = CeilDiv(length, wide_queries);
  if (length > narrow_queries && wide_tiles * heads * batch >= multiprocessors) {
    return {{Launch{kWide, {wide_tiles, heads, batch}, 1}}, 1};
  }
  const int64_t query_tiles = CeilDiv(length, narrow_queries);
  const int64_t key_tiles = CeilDiv(mem_len + std::min(length, narrow_queries), narrow_keys);
  const int64_t room =
      std::min(2 * multiprocessors, max_split_programs) / (query_tiles * heads * batch);
  const int64_t tiles_per_split = CeilDiv(key_tiles, std::clamp<int64_t>(room, 1, max_splits));
  const int64_t splits = CeilDiv(key_tiles, tiles_per_split);
  const Launch attend{kNarrow, {query_tiles * splits, heads, batch}, splits};
  const Launch merge{kMerge, {batch * length * heads, 1, 1}, splits};
  return {{attend, merge}, splits > 1 ? 2u : 1u};
}

}  // namespace txl
