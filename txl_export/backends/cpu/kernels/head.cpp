#include "head.h"

#include <math.h>
#include <string.h>

namespace txl {
namespace {

constexpr int kRowsAtOnce = 512, kWrittenLogitsAtOnce = 1 << 22;

Matrix columns_of(const Matrix& m, int first, int count) {
  auto from = [first](const float* values) { return values ? values + first : nullptr; };
  return {m.data + first / kStrip * strip_bytes(m.format, m.rows),
          m.format,
          m.rows,
          count,
          from(m.scales),
          from(m.sums),
          from(m.bias)};
}

}  // namespace

txl_status Head::reserve(int64_t all_rows) {
  const int rows = int(least<int64_t>(all_rows, kRowsAtOnce));
  int largest = 0;
  for (int i = 0; i < w_.n_clusters; ++i) largest = most(largest, w_.clusters[i].count);
  TXL_TRY(hidden_.reserve(rows, w_.d_model));
  TXL_TRY(projected_.reserve(rows, w_.widest_end));
  TXL_TRY(tails_.reserve(rows, kMostClusters));
  TXL_TRY(members_.reserve(rows));
  return masses_.reserve(size_t(rows) * (ceil_div(largest, Runner::kLogitsAtOnce) + 1));
}

// From `hidden_` to the rows that the cluster's table reads. Cluster 0 also fills `tails_`.
const Activations& Head::project(int index, int rows) {
  const Cluster& cluster = w_.clusters[index];
  const bool projects = cluster.head_projection.data;
  if (projects) runner_.apply(cluster.head_projection, hidden_, projected_, rows);
  const Activations& in = projects ? projected_ : hidden_;
  if (index == 0 && w_.n_clusters > 1) runner_.apply(w_.tails, in, tails_, rows);
  runner_.narrow(in, rows, cluster.head);
  return in;
}

Head::Mass Head::mass_of(const float* logits, int count) const {
  const float peak = runner_.kernels->peak(logits, count);
  return {peak, runner_.kernels->sum_exp(logits, count, peak, 1, nullptr)};
}

void Head::losses(const float* hidden, int64_t rows, const int64_t* targets, float* out) {
  memset(out, 0, 4 * rows);
  for (int index = 0; index < w_.n_clusters; ++index) {
    const Cluster& cluster = w_.clusters[index];
    int count = 0;
    for (int64_t row = 0; row < rows; ++row) {
      int column = int(targets[row]) - cluster.first;
      if (index && (column < 0 || column >= cluster.count)) continue;
      if (column >= cluster.count) {
        int tail = 1;
        while (targets[row] >= w_.clusters[tail].first + w_.clusters[tail].count) ++tail;
        column = cluster.count + tail - 1;
      }
      hidden_.write(count, 0, hidden + row * w_.d_model, w_.d_model);
      members_[count++] = {row, column, 0};
      if (count == kRowsAtOnce) add_losses(index, count, out), count = 0;
    }
    if (count) add_losses(index, count, out);
  }
}

void Head::add_losses(int index, int rows, float* out) {
  constexpr int kRun = Runner::kLogitsAtOnce;
  const Activations& in = project(index, rows);
  const Matrix& table = w_.clusters[index].head;
  const int runs = ceil_div(table.columns, kRun);
  const int blocks =
      most(ceil_div(rows, kMostProductRows), least(runner_.threads / runs, rows / 12));
  const size_t strip = strip_bytes(table.format, table.rows);
  const bool shared = strip * ceil_div(table.columns, kStrip) * rows >= Runner::kBytesToShare;
  runner_.team.run(runs * blocks, shared, [&](int task, int thread) {
    const int run = task / blocks, block = task % blocks, start = run * kRun;
    const int first = rows * block / blocks, count = rows * (block + 1) / blocks - first;
    const Matrix part = columns_of(table, start, least(kRun, table.columns - start));
    const Operand& all = in.operand();
    const Operand own{{in[first], all.floats.stride},
                      all.narrowed + first * all.narrowed_stride,
                      all.narrowed_stride,
                      all.quantization + first};
    float* logits = runner_.scratch(thread);
    const Product product{&part, own, {logits, kRun}, Activation::kNone, false};
    for (int column = 0; column < part.columns; column += kStrip) {
      const int width = least(kStrip, round_up(part.columns - column, kLane));
      runner_.kernels->multiply(product, {0, count}, {column, width},
                                part.data + (column / kStrip + 1) * strip);
    }
    for (int row = first; row < first + count; ++row, logits += kRun) {
      masses_[size_t(row) * (runs + 1) + run] = mass_of(logits, part.columns);
      const int column = members_[row].column - start;
      if (column >= 0 && column < part.columns) members_[row].logit = logits[column];
    }
  });
  const int tails = columns(index) - table.columns, parts = runs + (tails > 0);
  runner_.each_row(rows, 16 * runs, [&](int row) {
    Mass* masses = &masses_[size_t(row) * (runs + 1)];
    Member& member = members_[row];
    if (tails) masses[runs] = mass_of(tails_[row], tails);
    if (member.column >= table.columns) member.logit = tails_[row][member.column - table.columns];
    float peak = masses[0].peak;
    for (int i = 1; i < parts; ++i) peak = most(peak, masses[i].peak);
    double sum = 0;
    for (int i = 0; i < parts; ++i) sum += masses[i].sum * expf(masses[i].peak - peak);
    out[member.row] += float(log(sum) + (peak - member.logit));
  });
}

txl_status Head::log_probs(const float* hidden, int64_t rows, int index, float* out) {
  const Matrix& table = w_.clusters[index].head;
  const int width = columns(index);
  const int at_once =
      int(least<int64_t>(rows, least(kRowsAtOnce, ceil_div(kWrittenLogitsAtOnce, width))));
  TXL_TRY(reserve(at_once));
  TXL_TRY(logits_.reserve(at_once, width));
  for (int64_t done = 0; done < rows; done += at_once) {
    const int count = int(least<int64_t>(at_once, rows - done));
    for (int i = 0; i < count; ++i)
      hidden_.write(i, 0, hidden + (done + i) * w_.d_model, w_.d_model);
    const Activations& in = project(index, count);
    runner_.multiply({&table, in.operand(), logits_.rows(), Activation::kNone, false}, count);
    runner_.each_row(count, width, [&](int row) {
      logits_.write(row, table.columns, tails_[row], width - table.columns);
      const float* logits = logits_[row];
      const Mass mass = mass_of(logits, width);
      const float log_sum = logf(mass.sum);
      float* values = out + (done + row) * width;
      for (int i = 0; i < width; ++i) values[i] = logits[i] - mass.peak - log_sum;
    });
  }
  return TXL_OK;
}

}  // namespace txl
