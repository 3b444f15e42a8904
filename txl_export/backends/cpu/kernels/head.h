// The adaptive softmax. Hidden states are [rows, d_model], side by side.
#pragma once

#include "runner.h"

namespace txl {

class Head {
 public:
  explicit Head(Runner& runner) : runner_(runner), w_(runner.weights) {}

  // Cluster 0 ends with the totals of the others.
  int columns(int cluster) const {
    return w_.clusters[cluster].count + (cluster ? 0 : w_.n_clusters - 1);
  }
  // After this, `losses` allocates nothing for this many rows, and can't fail.
  txl_status reserve(int64_t rows);
  // The logits are reduced as they are made, and never written out.
  void losses(const float* hidden, int64_t rows, const int64_t* targets, float* out);
  // [rows, columns(cluster)]
  txl_status log_probs(const float* hidden, int64_t rows, int cluster, float* out);

 private:
  // A run of logits, as its peak and the sum of exp(logit - peak).
  struct Mass {
    float peak, sum;
  };
  const Activations& project(int cluster, int rows);
  void add_losses(int cluster, int rows, float* out);
  Mass mass_of(const float* logits, int count) const;

  Runner& runner_;
  const Weights& w_;
  Activations hidden_, projected_, tails_, logits_;
  Array<Mass> masses_;
  struct Member {
    int64_t row;
    int column;
    float logit;
  };
  Array<Member> members_;
};

}  // namespace txl
