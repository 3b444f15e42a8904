// Shares one layer's attention among the threads.
#pragma once

#include "memory.h"

namespace txl {

// One stream's tokens within a group of rows that pass through the layers together.
struct Segment {
  Memory* memory;
  int first, length;  // rows of the activations
  const int64_t* types;
  int64_t token;  // its place in the batch's [rows, length] arrays
};

struct AttentionRound {
  Runner& runner;
  int layer;
  const Segment* segments;
  int count, rows;
  bool one_memory;  // the segments share it, so they take turns with its spare slots
  Rows projected, attended;
  float* shared_scores;  // attention's scratch, once for each thread

  void run() const;

 private:
  Attention describe(const Segment& segment, int head) const;
  void forget(const Attention& at, int thread) const;
  bool worth_sharing() const;
  void by_heads() const;
  void by_streams(int blocks) const;
  void by_queries(int parts) const;
  void by_keys(int parts) const;
  void remember_all() const;
  Attention unit(int index) const { return describe(segments[index % count], index / count); }
  int units() const { return count * runner.weights.heads; }
};

}  // namespace txl
