#include "runner.h"

#include <string.h>

#include "memory.h"

namespace txl {

txl_status Activations::reserve(int rows, int width) {
  if (rows <= rows_ && width <= width_) return TXL_OK;
  rows = most(rows, rows_), width = most(width, width_);
  // A little more than a power of two, so that a tile's rows fall in different cache sets.
  const ptrdiff_t stride = round_up(width, kStrip) + kLane, narrowed = round_up(2 * stride, 64);
  TXL_TRY(pages_.reserve(rows * (4 * stride + narrowed + sizeof(Quantization))));
  pages_.prefer_huge_pages();
  char* const after_floats = pages_.data() + rows * 4 * stride;
  operand_ = {{reinterpret_cast<float*>(pages_.data()), stride},
              after_floats,
              narrowed,
              reinterpret_cast<Quantization*>(after_floats + rows * narrowed)};
  rows_ = rows, width_ = width;
  return TXL_OK;
}

void Activations::write(int row, int at, const float* values, int count) const {
  float* out = (*this)[row] + at;
  if (out != values) memcpy(out, values, 4 * size_t(count));
  memset(out + count, 0, 4 * size_t(round_up(at + count, kLane) - at - count));
}

txl_status Runner::open(const char* bundle, const txl_options& options, bool check) {
  threads = options.threads ? options.threads : 1;
  if (threads < 1 || threads > 1024) {
    return fail(TXL_BAD_INPUT, "threads is %d; give a number from 1 to 1,024", threads);
  }
  if (!(kernels = find_kernels(options.instruction_set))) {
    return fail(TXL_UNAVAILABLE, "this CPU has no instruction set '%.40s'; its best is %s",
                options.instruction_set, find_kernels(nullptr)->name);
  }
  TXL_TRY(weights.load(bundle, check));
  if (options.memory_precision)
    TXL_TRY(parse_precision(options.memory_precision, weights.shape.format));
  auto bytes = [](const Matrix& m) { return strip_bytes(m.format, m.rows) * m.columns / kStrip; };
  const Layer& first = weights.layers[0];
  const size_t layer =
      bytes(first.project) + bytes(first.attention.matrix) + 2 * bytes(first.expand);
  const size_t step = layer * weights.n_layers + Memory::bytes_for(weights);
  weights.shape.non_temporal = prefers_non_temporal(step / threads);
  scratch_floats_ =
      most<size_t>(attend_each_scratch_floats(weights.shape) + widened_floats(weights.shape),
                   kMostProductRows * kLogitsAtOnce);
  TXL_TRY(scratch_.reserve(threads * scratch_floats_));
  TXL_TRY(team.start(threads));
  return convert_positions();
}

txl_status Runner::convert_positions() {
  const AttentionShape& s = weights.shape;
  const int columns = round_up(s.distances, kStrip);
  table_bytes_ = columns / kStrip * key_strip_bytes(s);
  table_stride_ = table_bytes_ + (s.format == Format::kScaledInt8 ? 4 * columns : 0);
  TXL_TRY(positions_.reserve(table_stride_ * weights.n_layers * weights.heads));
  positions_.prefer_huge_pages();
  const size_t head_floats = size_t(s.distances) * s.d_head;
  for (int layer = 0; layer < weights.n_layers; ++layer) {
    const float* stored = weights.layers[layer].positions;
    team.run(weights.heads, true, [&](int head, int thread) {
      for (int c = 0; c < s.distances; ++c) {
        const float* column = stored + head * head_floats + size_t(c) * s.d_head;
        kernels->put_key(s, positions(layer, head), c, column, scratch(thread));
      }
    });
    weights.file.discard(stored, 4 * head_floats * weights.heads);
  }
  return TXL_OK;
}

Keys Runner::positions(int layer, int head) const {
  char* data = positions_.data() + (layer * weights.heads + head) * table_stride_;
  return {data,
          table_stride_ > table_bytes_ ? reinterpret_cast<float*>(data + table_bytes_) : nullptr};
}

void Runner::narrow(const Activations& in, int rows, const Matrix& matrix) {
  const bool bfloat16 = matrix.format == Format::kBfloat16 && kernels->multiplies_bfloat16;
  if (!is_quantized(matrix.format) && !bfloat16) return;
  each_row(rows, matrix.rows,
           [&](int row) { kernels->narrow(in.operand(), row, matrix.rows, matrix.format); });
}

// By strips. If those are too few for the threads, by rows too, and then by parts of strips.
Runner::Split Runner::split(const Matrix& matrix, int rows) const {
  Split s{ceil_div(rows, kMostProductRows), ceil_div(matrix.columns, kStrip), kStrip};
  auto uneven = [&] {
    const int64_t tasks = int64_t{s.row_blocks} * s.pieces;
    return tasks < 4 * threads && tasks % threads;
  };
  while (uneven() && rows / s.row_blocks >= 24) s.row_blocks *= 2;
  while (s.row_blocks * s.pieces < threads && s.width > kLane) {
    s.width /= 2, s.pieces = ceil_div(matrix.columns, s.width);
  }
  return s;
}

const char* Runner::first_strip(const Matrix& matrix, int rows, int thread) const {
  const Split s = split(matrix, rows);
  const int piece = team.first_task(thread, s.row_blocks * s.pieces) % s.pieces;
  return matrix.data + piece * s.width / kStrip * strip_bytes(matrix.format, matrix.rows);
}

void Runner::multiply(Product product, int rows, const Matrix* then) {
  product.non_temporal = weights.shape.non_temporal && rows == 1;
  const Matrix& matrix = *product.matrix;
  const Split s = split(matrix, rows);
  const size_t bytes = strip_bytes(matrix.format, matrix.rows);
  const int tasks = s.row_blocks * s.pieces, columns = round_up(matrix.columns, kLane);
  const bool shared = bytes * ceil_div(columns, kStrip) * ceil_div(rows, 2) >= kBytesToShare;
  team.run(tasks, shared, [&](int task, int thread) {
    const int block = task / s.pieces, column = task % s.pieces * s.width;
    const int first = rows * block / s.row_blocks, end = rows * (block + 1) / s.row_blocks;
    const int last_own = shared ? team.first_task(thread + 1, tasks) - 1 : tasks - 1;
    const char* next = nullptr;
    if (task == last_own) {
      next = then ? first_strip(*then, rows, thread) : nullptr;
    } else if (task < last_own && task >= team.first_task(thread, tasks)) {
      next = matrix.data + (task + 1) % s.pieces * s.width / kStrip * bytes;
    }
    kernels->multiply(product, {first, end - first}, {column, least(s.width, columns - column)},
                      next);
  });
}

void Runner::apply(const Matrix& matrix, const Activations& in, const Activations& out, int rows,
                   Activation activation) {
  narrow(in, rows, matrix);
  multiply({&matrix, in.operand(), out.rows(), activation, false}, rows);
}

}  // namespace txl
