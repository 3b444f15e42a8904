// The compiled operator that an engine carries. backends/cuda/attention.py describes the format.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace txl {

constexpr size_t kMostOperands = 20, kMostParameters = 32;

// Where a kernel's argument comes from: an operand's address, by its index among the inputs and
// then the outputs, or one of these.
enum Source : size_t {
  kWorkspace = kMostOperands,
  kLength,
  kKeyCount,
  kPositionCount,
  kSlotCount,
  kSplits,
  kZero,
  kSourceCount
};

// Every program's first inputs.
enum Input : size_t { kQuery, kKey, kValue, kPositions };

struct Kernel {
  std::string name, cubin, ptx;
  int64_t rows, columns;  // of its tile
  unsigned threads, shared_bytes;
  std::vector<size_t> parameters;  // each one's source
};

struct Program {
  // Throws std::runtime_error unless the bytes are a whole program that this library can launch.
  explicit Program(std::string_view bytes);

  std::string packed;
  std::vector<int64_t> input_types;  // ONNX's numbers for them
  std::vector<size_t> outputs;       // the input that each is like; all but the first are rings
  int64_t mem_len, workspace_bytes, max_splits, max_programs;
  std::array<Kernel, 2> kernels;  // wide, and then narrow
};

}  // namespace txl
