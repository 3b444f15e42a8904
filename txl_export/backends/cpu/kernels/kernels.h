// What the kernels take, and the table of them that is compiled for each instruction set.
#pragma once

#include <stddef.h>
#include <stdint.h>

namespace txl {

// A matrix lies in strips of 64 columns. Within a strip, element (k, column) is at
// [k / depth][column][k % depth], so that one vector load feeds one dot instruction.
enum class Format : uint32_t {
  kFloat32,     // depth 1
  kFloat16,     // depth 1
  kBfloat16,    // depth 2
  kInt8,        // depth 4, times activations that are quantized for each token
  kInt4,        // depth 8; after every 64 rows comes a line of their scales
  kScaledInt8,  // an int8 memory's values: depth 2, times 16 bits, to keep a softmax's long tail
  kByteKeys,    // its keys and positions: depth 4, stored plus 128, times 8-bit queries
};

template <auto constant>
struct Tag {
  static constexpr auto value = constant;
};

// Calls work(tag) for a memory's format, so that the compiler knows which it is.
template <class Work>
static inline __attribute__((always_inline)) void in_format(Format format, Work work) {
  if (format == Format::kFloat32) work(Tag<Format::kFloat32>{});
  if (format == Format::kFloat16) work(Tag<Format::kFloat16>{});
  if (format == Format::kBfloat16) work(Tag<Format::kBfloat16>{});
  if (format == Format::kScaledInt8) work(Tag<Format::kScaledInt8>{});
}

enum class Activation : uint32_t { kNone, kRelu, kGelu, kGeluTanh, kTanh };

constexpr int kStrip = 64;
constexpr int kInt4Block = 64;
constexpr int kLane = 16;  // every instruction set works on multiples of this many columns
constexpr int kMostProductRows = 96;
constexpr int kMostQueries = 16;   // in one pass over a head's memory
constexpr int kStreamsAtOnce = 6;  // in one pass over its position table

// These are static because each instruction set must keep its own compiled copy.
template <class T>
static constexpr T round_up(T n, int multiple) {
  return (n + multiple - 1) / multiple * multiple;
}
template <class T>
static constexpr T ceil_div(T n, T divisor) {
  return (n + divisor - 1) / divisor;
}
template <class T>
static constexpr T least(T a, T b) {
  return a < b ? a : b;
}
template <class T>
static constexpr T most(T a, T b) {
  return a > b ? a : b;
}

static constexpr int depth_of(Format f) {
  if (f == Format::kBfloat16 || f == Format::kScaledInt8) return 2;
  return f == Format::kInt8 || f == Format::kByteKeys ? 4 : f == Format::kInt4 ? 8 : 1;
}
static constexpr int column_bytes(Format f) {
  return f == Format::kFloat16 || f == Format::kScaledInt8 ? 2 : 4;
}
static constexpr bool is_quantized(Format f) { return f == Format::kInt8 || f == Format::kInt4; }
static constexpr Format key_format(Format memory) {
  return memory == Format::kScaledInt8 ? Format::kByteKeys : memory;
}
// The lines of 64 columns in one strip of a matrix with this many rows.
static constexpr int lines_of(Format f, int rows) {
  return f == Format::kInt4 ? ceil_div(rows, kInt4Block) * 9 : ceil_div(rows, depth_of(f));
}
static constexpr size_t strip_bytes(Format f, int rows) {
  return size_t(lines_of(f, rows)) * kStrip * column_bytes(f);
}

struct Matrix {
  const char* data;
  Format format;
  int rows, columns;
  const float* scales;  // kInt8: for each column
  const float* sums;    // kInt8 and kInt4: each column's sum, which undoes the activations' zero
  const float* bias;    // or null
};

// Rows of floats, padded with finite values to a multiple of 64.
struct Rows {
  float* data;
  ptrdiff_t stride;
};

// An activation is scale * (integer - zero).
struct Quantization {
  float scale, zero;
};

// Rows as a product reads them: the floats themselves, or the copy that `narrow` made.
struct Operand {
  Rows floats;
  char* narrowed;
  ptrdiff_t narrowed_stride;
  Quantization* quantization;
};

// out = activation(in * matrix + bias), plus the old `out` if `residual`.
struct Product {
  const Matrix* matrix;
  Operand in;
  Rows out;
  Activation activation;
  bool residual;
  bool non_temporal = false;
};

struct Span {
  int first, count;
};

// One head's keys or positions: a matrix with a column for each. An int8 memory has column scales.
struct Keys {
  char* data;
  float* scales;
};

// One head's values: a row for each slot, as wide as the head padded to 16.
struct Values {
  char* data;
  float* scales;
};

struct AttentionShape {
  Format format;
  int d_head;
  int ring;       // slots, a multiple of 64; the token at time t lies in slot t mod ring
  int furthest;   // the greatest distance that a query sees
  int clamp;      // column c of the position table is distance clamp - c
  int distances;  // its columns; more than clamp + 1 if queries see later keys too
  bool bidirectional;
  bool non_temporal = false;
};

// Some queries of one head of one stream. The segment is remembered before it attends.
struct Attention {
  const AttentionShape* shape;
  Keys keys, positions;
  Values values;
  const float* position_bias;
  const float* type_key;  // with token types: d_head weights and a bias for "the types differ"
  const int64_t* types;   // the segment's
  int start, length;      // the segment's time, and its tokens
  int remembered;
  Rows queries, out;  // at the segment's first token and this head's first feature
  int width;  // of all heads: a key lies this far after its query, and its value as far again
  // How far away the memory and the table that this thread reads next lie, or 0.
  ptrdiff_t next_memory, next_positions;
};

// The shapes of one thread's matrix registers, as Intel's instructions store them.
struct RegisterShapes {
  char bytes[64];
};

struct Kernels {
  const char* name;
  bool multiplies_bfloat16;

  // Makes one row ready for products with matrices of this format.
  void (*narrow)(const Operand&, int row, int width, Format);
  // Up to kMostProductRows rows by columns of one strip. It prefetches the strip at `next`.
  void (*multiply)(const Product&, Span rows, Span columns, const char* next);
  void (*normalize)(const float* in, float* out, int width, const float* scale, const float* shift,
                    float epsilon);
  // The GRU gate's two halves. `branch` holds r, z and h; `stream` holds r and z.
  void (*gate_reset)(const float* x, const float* branch, const float* stream, float* out,
                     int width);
  void (*gate_update)(float* x, const float* branch, const float* stream, const float* reset,
                      int width);

  // `scratch` takes a head's floats, padded to 16, twice.
  void (*put_key)(const AttentionShape&, Keys, int column, const float* key, float* scratch);
  void (*put_value)(const AttentionShape&, Values, int slot, const float* value, float* scratch);
  void (*remember)(const Attention&, float* scratch);  // puts the whole segment
  void (*attend)(const Attention&, Span queries, float* scratch);
  // Both, for one token of each of up to kStreamsAtOnce streams, in consecutive rows of one head.
  void (*attend_each)(const Attention* lone, int count, float* scratch);
  // `attend` for a lone query, in two steps that many threads can share. Results don't change.
  void (*score_part)(const Attention&, int part, int parts, float* shared, float* scratch);
  void (*mix_part)(const Attention&, Span features, const float* shared, float* scratch);

  // These read and write whole multiples of 16, and ignore what lies past `count`.
  float (*peak)(const float* values, int count);
  // The sum of exp((value - peak) * sharpness). The terms go to `out` unless it is null.
  float (*sum_exp)(const float* values, int count, float peak, float sharpness, float* out);

  // Other libraries expect a thread's matrix registers to keep the shapes that they gave them.
  void (*save_shapes)(RegisterShapes&);
  void (*restore_shapes)(const RegisterShapes&);
};

// The best that this CPU can run if `name` is null. Null if it can't run the one named.
const Kernels* find_kernels(const char* name);
// Whether a token's step should read past the caches, if each thread reads this many bytes in it.
bool prefers_non_temporal(size_t bytes);

static constexpr size_t key_strip_bytes(const AttentionShape& s) {
  return strip_bytes(key_format(s.format), s.d_head);
}
static constexpr ptrdiff_t value_line(const AttentionShape& s) {
  return round_up(s.d_head, kLane) * column_bytes(s.format);
}

// Floats in one query's row of scores, and of position terms.
static constexpr size_t score_floats(const AttentionShape& s) { return s.ring + 3 * kLane; }
static constexpr size_t term_floats(const AttentionShape& s) {
  return round_up(s.distances, kLane) + 3 * kLane;
}
static constexpr size_t attention_scratch_floats(const AttentionShape& s) {
  return kMostQueries * (score_floats(s) + term_floats(s) + 2 * round_up(s.d_head, kStrip)) +
         3 * score_floats(s);
}
static constexpr size_t attend_each_scratch_floats(const AttentionShape& s) {
  return attention_scratch_floats(s) + kStreamsAtOnce * term_floats(s);
}
// One head's 16-bit keys, values and positions, as fp32.
static constexpr size_t widened_floats(const AttentionShape& s) {
  const size_t keys = s.ring + round_up(s.distances, kStrip);
  const bool narrow = s.format == Format::kFloat16 || s.format == Format::kBfloat16;
  return narrow ? (keys + s.ring) * round_up(s.d_head, kLane) : 0;
}

}  // namespace txl
