// One stream's keys and values: a ring for each layer and head, packed as the products read it.
#pragma once

#include "runner.h"

namespace txl {

txl_status parse_precision(const char* name, Format& format);
const char* precision_name(Format format);

class Memory {
 public:
  static size_t bytes_for(const Weights& weights);
  // The floats of a memory in time order, [layers, 2, heads, remembered, d_head].
  static size_t floats_for(const Weights& weights, int64_t seen);

  // It starts as zeros, which is a fresh stream's memory in every format.
  txl_status allocate(const Weights& weights);
  Keys keys(int layer, int head) const;
  Values values(int layer, int head) const;

  int64_t seen() const { return seen_; }
  void advance(int tokens);
  void rewind(int64_t seen) { seen_ = seen; }

  // These two take a fresh memory. The floats need no alignment.
  void copy_from(const Memory& other);
  void set(Runner& runner, int64_t seen, const char* floats);
  void get(char* floats) const;

 private:
  struct Layout {
    explicit Layout(const AttentionShape& shape);
    size_t values, scales, end;
  };
  char* ring(int layer, int head) const;
  int slot_of(int state) const;
  void start_at(int64_t seen);

  const Weights* weights_ = nullptr;
  Pages pages_;
  int64_t seen_ = 0;
};

}  // namespace txl
