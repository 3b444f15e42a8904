#include "body.h"

#include <string.h>

#include "elements.h"

namespace txl {
namespace {

// More tokens than this gain nothing from sharing a pass over the weights.
constexpr int kTokensAtOnce = 512;

}  // namespace

txl_status Body::reserve(int64_t batch, int length) {
  const int rows = int(least<int64_t>(batch * length, most(length, kTokensAtOnce))), d = w_.d_model;
  TXL_TRY(segments_.reserve(rows));
  TXL_TRY(members_.reserve(rows));
  TXL_TRY(stream_.reserve(rows, d));
  TXL_TRY(normed_.reserve(rows, d));
  TXL_TRY(projected_.reserve(rows, 3 * w_.d_attention()));
  TXL_TRY(attended_.reserve(rows, w_.d_attention()));
  TXL_TRY(inner_.reserve(rows, w_.d_inner));
  for (Activations& end : ends_) TXL_TRY(end.reserve(rows, w_.widest_end));
  if (w_.gated) {
    TXL_TRY(branch_.reserve(rows, d));
    TXL_TRY(gate_branch_.reserve(rows, 3 * d));
    TXL_TRY(gate_stream_.reserve(rows, 2 * d));
  }
  return shared_scores_.reserve(runner_.threads / 2 * attention_scratch_floats(w_.shape));
}

void Body::step(const txl_batch& batch, Memory* (*memory_of)(txl_stream*)) {
  one_memory_ = batch.peek;
  count_ = rows_ = 0;
  for (int64_t row = 0; row < batch.rows; ++row) {
    const int length = int(batch.lengths[row]);
    if (!length) continue;
    if (rows_ && rows_ + length > kTokensAtOnce) run_group(batch);
    const int64_t token = row * batch.length;
    segments_[count_++] = {memory_of(batch.streams[batch.peek ? 0 : row]), rows_, length,
                           batch.token_types ? batch.token_types + token : nullptr, token};
    rows_ += length;
  }
  if (rows_) run_group(batch);
}

void Body::run_group(const txl_batch& batch) {
  if (w_.input_width) {
    read_vectors(static_cast<const float*>(batch.inputs));
  } else {
    embed(static_cast<const int64_t*>(batch.inputs));
  }
  for (int layer = 0; layer < w_.n_layers; ++layer) run_layer(layer);
  write_hidden(batch.hidden);
  count_ = rows_ = 0;
}

// A cluster that has a projection gathers its tokens side by side first.
void Body::embed(const int64_t* ids) {
  for (int index = 0; index < w_.n_clusters; ++index) {
    const Cluster& cluster = w_.clusters[index];
    const Matrix &table = cluster.embedding, &projection = cluster.embedding_projection;
    int count = 0;
    each_token([&](int row, int64_t token) {
      const int64_t column = ids[token] - cluster.first;
      if (column >= 0 && column < cluster.count) members_[count++] = {row, int(column)};
    });
    const Activations& to = projection.data ? ends_[0] : stream_;
    runner_.each_row(count, 4 * table.rows, [&](int i) {
      const int row = projection.data ? i : members_[i].row;
      read_column(table, members_[i].column, w_.embedding_scale, to[row]);
      to.write(row, 0, to[row], table.rows);
    });
    if (!projection.data || !count) continue;
    runner_.apply(projection, ends_[0], ends_[1], count);
    for (int i = 0; i < count; ++i) stream_.write(members_[i].row, 0, ends_[1][i], w_.d_model);
  }
}

void Body::read_vectors(const float* vectors) {
  const int side = w_.side_inputs;
  int width = w_.input_width - side;
  const Activations* in = w_.n_inputs ? ends_ : &stream_;
  each_token(
      [&](int row, int64_t token) { in->write(row, 0, vectors + token * w_.input_width, width); });
  for (int i = 0; i < w_.n_inputs; ++i) {
    const bool last = i == w_.n_inputs - 1;
    if (last) {
      each_token([&](int row, int64_t token) {
        in->write(row, width, vectors + (token + 1) * w_.input_width - side, side);
      });
    }
    const Dense& dense = w_.inputs[i];
    const Activations* out = last ? &stream_ : &ends_[(i + 1) % 2];
    runner_.apply(dense.matrix, *in, *out, rows_, dense.activation);
    in = out, width = dense.matrix.columns;
  }
}

// A post-norm is applied on the way into the next branch, in the same pass that narrows its rows.
void Body::run_layer(int index) {
  const Layer& layer = w_.layers[index];
  const Norm* before = index ? &w_.layers[index - 1].feed_forward.norm : nullptr;
  const Activations& x = enter(w_.pre_norm ? &layer.attention.norm : before, layer.project);
  runner_.multiply({&layer.project, x.operand(), projected_.rows(), Activation::kNone, false},
                   rows_);
  AttentionRound{runner_,
                 index,
                 segments_.data(),
                 count_,
                 rows_,
                 one_memory_,
                 projected_.rows(),
                 attended_.rows(),
                 shared_scores_.data()}
      .run();
  join(layer.attention, attended_, &layer.expand);

  const Activations& y =
      enter(&(w_.pre_norm ? layer.feed_forward : layer.attention).norm, layer.expand);
  runner_.multiply({&layer.expand, y.operand(), inner_.rows(), w_.activation, false}, rows_,
                   &layer.feed_forward.matrix);
  join(layer.feed_forward, inner_,
       index + 1 < w_.n_layers ? &w_.layers[index + 1].project : nullptr);
}

const Activations& Body::enter(const Norm* norm, const Matrix& matrix) {
  const Activations& out = w_.pre_norm ? normed_ : stream_;
  const Kernels& kernels = *runner_.kernels;
  runner_.each_row(rows_, w_.d_model, [&](int row) {
    if (norm)
      kernels.normalize(stream_[row], out[row], w_.d_model, norm->scale, norm->shift, w_.epsilon);
    kernels.narrow(out.operand(), row, w_.d_model, matrix.format);
  });
  return out;
}

void Body::join(const Join& join, const Activations& in, const Matrix* then) {
  runner_.narrow(in, rows_, join.matrix);
  const Rows out = w_.gated ? branch_.rows() : stream_.rows();
  runner_.multiply({&join.matrix, in.operand(), out, join.activation, !w_.gated}, rows_, then);
  if (!w_.gated) return;
  const Kernels& kernels = *runner_.kernels;
  const int d = w_.d_model;
  runner_.apply(join.gate.branch, branch_, gate_branch_, rows_);
  runner_.apply(join.gate.stream, stream_, gate_stream_, rows_);
  runner_.each_row(rows_, d, [&](int row) {
    kernels.gate_reset(stream_[row], gate_branch_[row], gate_stream_[row], normed_[row], d);
  });
  runner_.apply(join.gate.reset, normed_, branch_, rows_);
  runner_.each_row(rows_, d, [&](int row) {
    kernels.gate_update(stream_[row], gate_branch_[row], gate_stream_[row], branch_[row], d);
  });
}

void Body::write_hidden(float* hidden) {
  const Norm norms[] = {w_.pre_norm ? Norm{} : w_.layers[w_.n_layers - 1].feed_forward.norm,
                        w_.final_norm};
  runner_.each_row(rows_, w_.d_model, [&](int row) {
    for (const Norm& norm : norms) {
      if (!norm.scale) continue;
      runner_.kernels->normalize(stream_[row], stream_[row], w_.d_model, norm.scale, norm.shift,
                                 w_.epsilon);
    }
  });
  const Activations* in = &stream_;
  for (int i = 0; i < w_.n_outputs; in = &ends_[i++ % 2]) {
    runner_.apply(w_.outputs[i].matrix, *in, ends_[i % 2], rows_, w_.outputs[i].activation);
  }
  const size_t width = w_.hidden_width;
  each_token(
      [&](int row, int64_t token) { memcpy(hidden + token * width, (*in)[row], 4 * width); });
}

}  // namespace txl
