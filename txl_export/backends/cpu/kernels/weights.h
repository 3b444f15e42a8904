// The model as fused.bin describes it.
#pragma once

#include "packed_file.h"

namespace txl {

constexpr int kMostClusters = 64;

struct Norm {
  const float *scale, *shift;
};

struct Gate {
  Matrix branch, stream, reset;
};

// How a branch's output joins the stream.
struct Join {
  Matrix matrix;
  Activation activation;
  Gate gate;  // if the model is gated
  Norm norm;  // before the branch, or after the join
};

struct Layer {
  Matrix project, expand;
  Join attention, feed_forward;
  const float* positions;      // [heads, distances, d_head]
  const float* position_bias;  // [heads, distances padded to 16]
  const float* type_keys;      // [heads, d_head + 1], or null
};

struct Dense {
  Matrix matrix;
  Activation activation;
};

// The ids from `first` on. Tables have a column for each id. An absent matrix has no data.
struct Cluster {
  int first, count;
  Matrix embedding, embedding_projection, head_projection, head;
};

struct Weights {
  txl_status load(const char* folder, bool check);

  int remembered(int64_t seen) const {
    return zero_start ? mem_len : int(least<int64_t>(seen, mem_len));
  }
  int d_attention() const { return heads * shape.d_head; }

  PackedFile file;
  int n_layers, d_model, heads, d_inner, vocab_size, mem_len, segment_len, max_segment_len;
  int input_width, side_inputs, hidden_width, n_inputs, n_outputs, n_clusters;
  int widest_end;  // of the rows that the ends and the head's projections read and write
  bool pre_norm, gated, zero_start, has_head;
  float epsilon, embedding_scale;
  Activation activation;
  AttentionShape shape;  // its format is the memory's default until the model is opened
  Array<Layer> layers;
  Array<Dense> inputs, outputs;
  Norm final_norm;
  Cluster clusters[kMostClusters];
  Matrix tails;

 private:
  void load_sizes();
  void load_layer(Layer& layer);
  void load_join(Join& join, const char* branch, const char* matrix, int rows);
  txl_status load_chain(const char* end, Array<Dense>& chain, int count, int& width, int side);
  void load_vocabulary();
};

}  // namespace txl
