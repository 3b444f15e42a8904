// The layers, from ids or vectors to hidden states.
#pragma once

#include "attention_round.h"

namespace txl {

class Body {
 public:
  explicit Body(Runner& runner) : runner_(runner), w_(runner.weights) {}

  // After this, `step` allocates nothing for rows up to this long, and can't fail.
  txl_status reserve(int64_t rows, int length);
  // The batch has been checked. It doesn't count the tokens as seen.
  void step(const txl_batch& batch, Memory* (*memory_of)(txl_stream*));

 private:
  void run_group(const txl_batch& batch);
  void embed(const int64_t* ids);
  void read_vectors(const float* vectors);
  void run_layer(int index);
  const Activations& enter(const Norm* norm, const Matrix& matrix);
  void join(const Join& join, const Activations& branch, const Matrix* then);
  void write_hidden(float* hidden);

  template <class Work>
  void each_token(const Work& work) const {
    for (int i = 0; i < count_; ++i) {
      const Segment& s = segments_[i];
      for (int t = 0; t < s.length; ++t) work(s.first + t, s.token + t);
    }
  }

  Runner& runner_;
  const Weights& w_;
  Array<Segment> segments_;
  struct Member {
    int row, column;
  };
  Array<Member> members_;  // of one cluster of the vocabulary
  int count_ = 0, rows_ = 0;
  bool one_memory_ = false;
  Activations stream_, normed_, projected_, attended_, inner_, ends_[2];
  Activations branch_, gate_branch_, gate_stream_;
  Array<float> shared_scores_;
};

}  // namespace txl
