// A loaded model's threads and buffers, and how products and rows are shared among the threads.
#pragma once

#include "team.h"
#include "weights.h"

namespace txl {

// Rows of activations, with room for their narrowed copy.
class Activations {
 public:
  txl_status reserve(int rows, int width);
  const Operand& operand() const { return operand_; }
  Rows rows() const { return operand_.floats; }
  float* operator[](ptrdiff_t row) const { return rows().data + row * rows().stride; }
  // Writes part of a row, and zeros from there to a multiple of 16.
  void write(int row, int at, const float* values, int count) const;

 private:
  Pages pages_;
  Operand operand_{};
  int rows_ = 0, width_ = 0;
};

struct Runner {
  txl_status open(const char* bundle, const txl_options& options, bool check);

  // Calls work(row) for each row.
  template <class Work>
  void each_row(int rows, int width, const Work& work) {
    const int runs = least(rows, 2 * team.size());
    team.run(runs, int64_t{rows} * width >= kRowWorkToShare, [&](int run, int) {
      const int64_t count = rows;
      for (int row = count * run / runs; row < count * (run + 1) / runs; ++row) work(row);
    });
  }
  // Makes rows ready for a product with this matrix.
  void narrow(const Activations& in, int rows, const Matrix& matrix);
  // `then` is the matrix of the next product, whose start is prefetched.
  void multiply(Product product, int rows, const Matrix* then = nullptr);
  // Both of those.
  void apply(const Matrix& matrix, const Activations& in, const Activations& out, int rows,
             Activation activation = Activation::kNone);
  // The strip on which this thread will start a product.
  const char* first_strip(const Matrix& matrix, int rows, int thread) const;

  float* scratch(int thread) const { return scratch_.data() + thread * scratch_floats_; }
  Keys positions(int layer, int head) const;

  static constexpr int kRowWorkToShare = 8192, kBytesToShare = 64 << 10;
  static constexpr int kLogitsAtOnce = 8 * kStrip;

  Weights weights;
  const Kernels* kernels;
  int threads;
  Team team;

 private:
  struct Split {
    int row_blocks, pieces, width;
  };
  Split split(const Matrix& matrix, int rows) const;
  txl_status convert_positions();

  Array<float> scratch_;
  size_t scratch_floats_;
  Pages positions_;  // in the memory's format
  size_t table_bytes_, table_stride_;
};

}  // namespace txl
