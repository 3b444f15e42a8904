#include "program.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

namespace txl {
namespace {

constexpr std::string_view kMagic = "txl attention 3";

void Require(bool holds, const char* problem) {
  if (!holds) {
    throw std::runtime_error(std::string("the engine's kernels ") + problem +
                             "; build the engine and this library with one release of txl-export");
  }
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <typename Number = int64_t>
  Number Word(int64_t low, int64_t high = INT32_MAX) {
    int64_t word;
    std::memcpy(&word, Bytes(sizeof word).data(), sizeof word);  // CUDA's hosts are little-endian
    Require(low <= word && word <= high, "hold a size that is out of range");
    return static_cast<Number>(word);
  }

  std::string_view String() { return Bytes(Word<size_t>(0)); }

 private:
  std::string_view Bytes(size_t count) {
    Require(count <= rest_.size(), "are cut short");
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  std::string_view rest_;
};

Kernel ReadKernel(Reader& reader, const std::vector<std::string_view>& sources) {
  Kernel kernel;
  reader.String();  // its key, which its place implies
  kernel.name = reader.String();
  kernel.rows = reader.Word(1);
  kernel.columns = reader.Word(1);
  kernel.threads = reader.Word<unsigned>(1);
  kernel.shared_bytes = reader.Word<unsigned>(0);
  for (int64_t left = reader.Word(0, kMostParameters); left > 0; --left) {
    // From the end, because the operands that a program lacks have no name, as kZero has none.
    const auto found = std::find(sources.rbegin(), sources.rend(), reader.String());
    Require(found != sources.rend(), "use a name that this library doesn't know");
    kernel.parameters.push_back(static_cast<size_t>(sources.rend() - found - 1));
  }
  kernel.cubin = reader.String();
  kernel.ptx = reader.String();
  return kernel;
}

}  // namespace

Program::Program(std::string_view bytes) : packed(bytes) {
  Reader reader(bytes);
  Require(bytes.size() < 8 + kMagic.size() || bytes.substr(8, kMagic.size()) == kMagic,
          "are in another format");
  reader.String();
  std::vector<std::string_view> sources;
  const int64_t input_count = reader.Word(kPositions + 1, kMostOperands - 3);
  for (int64_t left = input_count; left > 0; --left) {
    sources.push_back(reader.String());
    input_types.push_back(reader.Word(1));
  }
  for (int64_t left = reader.Word(1, 3); left > 0; --left) {
    sources.push_back(reader.String());
    outputs.push_back(reader.Word<size_t>(0, input_count - 1));
  }
  sources.resize(kMostOperands);
  sources.insert(sources.end(),
                 {"workspace", "length", "n_keys", "n_positions", "n_slots", "splits", ""});
  mem_len = reader.Word(0);
  workspace_bytes = reader.Word(0);
  max_splits = reader.Word(1);
  max_programs = reader.Word(1);
  reader.Word(2, 2);
  for (Kernel& kernel : kernels) kernel = ReadKernel(reader, sources);
}

}  // namespace txl
