// Steps of many streams, and the head's operations.
#include <inttypes.h>
#include <math.h>
#include <string.h>

#include "handles.h"

namespace txl {

txl_status check_ids(const Weights& w, const int64_t* ids, size_t count) {
  for (size_t i = 0; i < count; ++i) {
    if (ids[i] >= 0 && ids[i] < w.vocab_size) continue;
    return fail(TXL_BAD_INPUT, "id %" PRId64 " is outside the vocabulary; give ids from 0 to %d",
                ids[i], w.vocab_size - 1);
  }
  return TXL_OK;
}

txl_status check_head(const Weights& w) {
  if (w.has_head) return TXL_OK;
  return fail(TXL_BAD_INPUT,
              "this bundle gives hidden states and has no vocabulary head; export it without "
              "--output-kind hidden");
}

txl_status check_sampling(const txl_sampling& s) {
  if (s.temperature >= 0 && isfinite(s.temperature) && s.top_k >= 0 && s.top_p > 0 && s.top_p <= 1)
    return TXL_OK;
  return fail(TXL_BAD_INPUT,
              "the sampling can't be used; give a temperature and a top_k from 0 up, and a top_p "
              "above 0 and at most 1");
}

void step_checked(txl_model* model, const txl_batch& batch) {
  model->body.step(batch, [](txl_stream* stream) { return &stream->memory; });
  const int64_t width = model->info.hidden_width;
  for (int64_t row = 0; !batch.peek && row < batch.rows; ++row) {
    txl_stream* stream = batch.streams[row];
    if (const int64_t length = batch.lengths[row]) {
      stream->memory.advance(int(length));
      stream->predicts = true;
      if (!model->info.input_width)
        stream->remember(static_cast<const int64_t*>(batch.inputs) + row * batch.length, length);
      memcpy(stream->last_hidden(), batch.hidden + (row * batch.length + length - 1) * width,
             4 * width);
    }
  }
}

namespace {

txl_status check_batch(txl_model* model, const txl_batch& b) {
  const Weights& w = model->runner.weights;
  TXL_TRY(given(b.streams && b.lengths && b.inputs && b.hidden));
  if (b.rows < 1 || b.rows > INT32_MAX || b.length < 1 || b.length > w.max_segment_len) {
    return fail(TXL_BAD_INPUT,
                "the batch is %" PRId64 " by %" PRId64 "; give rows of 1 to %d tokens", b.rows,
                b.length, w.max_segment_len);
  }
  const uint64_t step = ++model->steps;
  for (int64_t row = 0; row < b.rows; ++row) {
    if (!b.peek || row == 0) {
      txl_stream* stream = b.streams[row];
      if (!stream || stream->model != model || stream->last_step == step) {
        return fail(TXL_BAD_INPUT,
                    "row %" PRId64
                    " has no stream of its own; give each of this model's streams once",
                    row);
      }
      stream->last_step = step;
    }
    if (b.lengths[row] < 0 || b.lengths[row] > b.length) {
      return fail(TXL_BAD_INPUT, "lengths don't fit the segment; give each from 0 to %" PRId64,
                  b.length);
    }
    if (!w.input_width)
      TXL_TRY(check_ids(w, static_cast<const int64_t*>(b.inputs) + row * b.length, b.lengths[row]));
  }
  return TXL_OK;
}

txl_status check_rows(const txl_model* model, int64_t rows) {
  TXL_TRY(check_head(model->runner.weights));
  return rows >= 0 ? TXL_OK : fail(TXL_BAD_INPUT, "the count of rows is negative; give 0 or more");
}

}  // namespace
}  // namespace txl

using namespace txl;

txl_status txl_step(txl_model* model, const txl_batch* batch) {
  TXL_TRY(given(model && batch));
  Lock lock(model);
  TXL_TRY(lock.status);
  TXL_TRY(check_batch(model, *batch));
  TXL_TRY(model->body.reserve(batch->rows, int(batch->length)));
  step_checked(model, *batch);
  return TXL_OK;
}

txl_status txl_losses(txl_model* model, const float* hidden, int64_t rows, const int64_t* targets,
                      float* losses) {
  TXL_TRY(given(model && hidden && targets && losses));
  TXL_TRY(check_rows(model, rows));
  TXL_TRY(check_ids(model->runner.weights, targets, rows));
  Lock lock(model);
  TXL_TRY(lock.status);
  TXL_TRY(model->head.reserve(rows));
  model->head.losses(hidden, rows, targets, losses);
  return TXL_OK;
}

txl_status txl_cluster(txl_model* model, const float* hidden, int64_t rows, int64_t cluster,
                       float* log_probs, int64_t columns) {
  TXL_TRY(given(model && hidden && log_probs));
  TXL_TRY(check_rows(model, rows));
  if (cluster < 0 || cluster >= model->runner.weights.n_clusters ||
      columns != model->head.columns(int(cluster))) {
    return fail(TXL_BAD_INPUT,
                "there is no cluster %" PRId64 " of %" PRId64
                " columns; see the manifest's cutoffs",
                cluster, columns);
  }
  Lock lock(model);
  TXL_TRY(lock.status);
  return model->head.log_probs(hidden, rows, int(cluster), log_probs);
}

txl_status txl_draw(txl_model* model, const float* hidden, const float* head,
                    const txl_sampling* sampling, const double* uniforms, int64_t id_and_used[2]) {
  TXL_TRY(given(model && hidden && head && sampling && uniforms && id_and_used));
  TXL_TRY(check_head(model->runner.weights));
  TXL_TRY(check_sampling(*sampling));
  for (int i = 0; i < 2 * model->runner.weights.n_clusters; ++i) {
    if (!(uniforms[i] >= 0 && uniforms[i] < 1))
      return fail(TXL_BAD_INPUT, "uniform %d is %g; give numbers in [0, 1)", i, uniforms[i]);
  }
  Lock lock(model);
  TXL_TRY(lock.status);
  TXL_TRY(model->sampler.start(hidden, head));
  const double* next = uniforms;
  TXL_TRY(model->sampler.sample(*sampling, next, id_and_used[0]));
  id_and_used[1] = next - uniforms;
  return TXL_OK;
}

txl_status txl_top(txl_model* model, const float* hidden, const float* head, int64_t k,
                   int64_t* ids, float* log_probs) {
  TXL_TRY(given(model && hidden && head && ids && log_probs));
  TXL_TRY(check_head(model->runner.weights));
  if (k < 1 || k > model->info.vocab_size) {
    return fail(TXL_BAD_INPUT, "k is %" PRId64 "; give a number from 1 to %" PRId64, k,
                model->info.vocab_size);
  }
  Lock lock(model);
  TXL_TRY(lock.status);
  TXL_TRY(model->sampler.start(hidden, head));
  return model->sampler.top(k, ids, log_probs);
}
