// The compiled kernels that an engine carries. kernels/cuda/binary.py describes the format.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace txl {

// The operator's inputs and outputs, in the order of kernels/geometry.py, and then what else a
// kernel may take. Those from kLength on are int32, and the others are device pointers.
// clang-format off
enum Operand {
  kQuery, kKey, kValue, kKeyRing, kValueRing, kPositions, kPositionBias, kLengths, kSeen, kSlots,
  kAttended, kNewKeyRing, kNewValueRing,
  kPartials, kUnused,
  kLength, kSlotCount, kSplits,
  kOperandCount
};
// clang-format on
constexpr int kInputCount = kAttended, kOutputCount = kPartials - kAttended;

constexpr int kMostParameters = 32;

enum Variant { kWide, kNarrow, kMerge, kVariantCount };

struct Kernel {
  std::string name, cubin, ptx;
  unsigned threads = 0, shared_bytes = 0;
  std::vector<Operand> parameters;
};

struct Launch {
  Variant variant;
  std::array<int64_t, 3> grid;
  int64_t splits;
};

struct Plan {
  std::array<Launch, 2> launches;
  size_t count;
};

// The twin of kernels/cuda/schedule.py.
struct Schedule {
  int64_t heads, mem_len, wide_queries, narrow_queries, narrow_keys, max_splits, max_split_programs,
      workspace_bytes;

  Plan For(int64_t batch, int64_t length, int64_t multiprocessors) const;
};

struct Program {
  // Throws std::runtime_error unless the bytes are a whole program that this library can launch.
  explicit Program(std::string_view bytes);

  std::string packed;
  int64_t element_type;  // ONNX's number for it
  int64_t slot_bytes;    // one stream's share of one ring
  Schedule schedule;
  std::array<Kernel, kVariantCount> kernels;
};

}  // namespace txl
