#include "weights.h"

#include <stdio.h>

namespace txl {
namespace {

// The package's own limits. Within them, no product of sizes overflows.
constexpr int kMostLayers = 512, kMostHeads = 1024, kWidest = 1 << 17, kLargestVocabulary = 1 << 24;
constexpr int kLongestMemory = 1 << 17, kLongestSegment = 1 << 13;

struct Name {
  Name(const char* start, const char* end) { snprintf(text, sizeof text, "%s%s", start, end); }
  operator const char*() const { return text; }
  char text[40];
};

Activation activation_of(PackedFile& file, const char* name) {
  return Activation(file.integer(name, 0, int(Activation::kTanh)));
}

}  // namespace

txl_status Weights::load(const char* folder, bool check) {
  TXL_TRY(file.open(folder, check));
  load_sizes();
  TXL_TRY(file.status());
  TXL_TRY(layers.reserve(n_layers));
  for (int i = 0; i < n_layers; ++i) {
    file.enter("layer", i);
    load_layer(layers[i]);
  }
  int width = input_width ? input_width - side_inputs : d_model;
  widest_end = most(input_width, d_model);
  TXL_TRY(load_chain("input", inputs, n_inputs, width, side_inputs));
  file.require(width == d_model && (n_inputs ? input_width : !side_inputs), "n_inputs");
  TXL_TRY(load_chain("output", outputs, n_outputs, width, 0));
  hidden_width = width;
  file.require(!has_head || !n_outputs, "n_outputs");
  final_norm.scale = file.optional_floats("final_norm_scale", d_model);
  final_norm.shift = file.optional_floats("final_norm_shift", d_model);
  load_vocabulary();
  return file.status();
}

void Weights::load_sizes() {
  auto size = [&](const char* name, int low, int high) {
    return int(file.integer(name, low, high));
  };
  n_layers = size("n_layers", 1, kMostLayers);
  d_model = size("d_model", 1, kWidest);
  d_inner = size("d_inner", 1, kWidest);
  heads = size("n_heads", 1, kMostHeads);
  shape.d_head = size("d_head", 1, kWidest);
  mem_len = size("mem_len", 0, kLongestMemory);
  max_segment_len = size("max_segment_len", 1, kLongestSegment);
  segment_len = size("segment_len", 1, max_segment_len);
  shape.ring = round_up(mem_len + max_segment_len, kStrip);
  shape.furthest = size("furthest", 0, mem_len + max_segment_len - 1);
  shape.clamp = size("clamp", 0, shape.furthest);
  shape.distances = shape.clamp + 1 + size("ahead", 0, max_segment_len - 1);
  shape.bidirectional = size("bidirectional", 0, 1);
  shape.format = Format(size("memory_format", 0, int(Format::kScaledInt8)));
  file.require(!is_quantized(shape.format), "memory_format");
  pre_norm = size("pre_norm", 0, 1);
  gated = size("gated", 0, 1);
  zero_start = size("zero_start", 0, 1);
  activation = activation_of(file, "activation");
  input_width = size("input_width", 0, kWidest);
  side_inputs = size("side_inputs", 0, most(0, input_width - 1));
  n_inputs = size("n_inputs", 0, kMostLayers);
  n_outputs = size("n_outputs", 0, kMostLayers);
  has_head = size("has_head", 0, 1);
  n_clusters = size("n_clusters", has_head || !input_width, kMostClusters);
  const float *eps = file.floats("norm_eps", 1), *scale = file.floats("embedding_scale", 1);
  if (!file.status()) epsilon = *eps, embedding_scale = *scale;
}

void Weights::load_layer(Layer& layer) {
  layer.project = file.matrix("project", d_model, 3 * d_attention());
  layer.expand = file.matrix("expand", d_model, d_inner);
  load_join(layer.attention, "attention", "output", d_attention());
  load_join(layer.feed_forward, "feed_forward", "contract", d_inner);
  layer.positions = file.floats("positions", int64_t{d_attention()} * shape.distances);
  layer.position_bias = file.floats("position_bias", heads * round_up(shape.distances, kLane));
  layer.type_keys = file.optional_floats("type_keys", d_attention() + heads);
}

void Weights::load_join(Join& join, const char* branch, const char* matrix, int rows) {
  join.matrix = file.matrix(matrix, rows, d_model);
  join.activation = activation_of(file, Name(branch, "_activation"));
  join.norm = {file.floats(Name(branch, "_norm_scale"), d_model),
               file.optional_floats(Name(branch, "_norm_shift"), d_model)};
  if (!gated) return;
  join.gate = {file.matrix(Name(branch, "_gate_branch"), d_model, 3 * d_model),
               file.matrix(Name(branch, "_gate_stream"), d_model, 2 * d_model),
               file.matrix(Name(branch, "_gate_reset"), d_model, d_model)};
}

txl_status Weights::load_chain(const char* end, Array<Dense>& chain, int count, int& width,
                               int side) {
  TXL_TRY(chain.reserve(count));
  for (int i = 0; i < count; ++i) {
    file.enter(end, i);
    const int rows = width + (i == count - 1 ? side : 0);
    width = int(file.integer("width", 1, kWidest));
    chain[i] = {file.matrix("matrix", rows, width), activation_of(file, "activation")};
    widest_end = most(widest_end, most(rows, width));
  }
  file.enter(nullptr);
  return TXL_OK;
}

void Weights::load_vocabulary() {
  vocab_size = 0;
  int head_width = 0;
  for (int i = 0; i < n_clusters; ++i) {
    file.enter("cluster", i);
    Cluster& c = clusters[i];
    c.first = vocab_size, c.count = int(file.integer("count", 1, kLargestVocabulary - vocab_size));
    vocab_size += c.count;
    const int width = int(file.integer("width", 1, kWidest));
    auto projection = [&](const char* name, int rows, int columns) {
      return file.has(name) || rows != columns ? file.matrix(name, rows, columns) : Matrix{};
    };
    if (!input_width) {
      c.embedding = file.matrix("embedding", width, c.count);
      file.require(c.embedding.format != Format::kInt4, "embedding");
      c.embedding_projection = projection("embedding_projection", width, d_model);
    }
    if (has_head) {
      c.head_projection = projection("head_projection", d_model, width);
      c.head = file.matrix("head", width, c.count);
    }
    widest_end = most(widest_end, width);
    if (i == 0) head_width = width;
  }
  file.enter(nullptr);
  if (has_head && n_clusters > 1) tails = file.matrix("tails", head_width, n_clusters - 1);
}

}  // namespace txl
