// Feeding, scoring and sampling one stream's ids.
#include <math.h>

#include "handles.h"

using namespace txl;

namespace {

// `losses` may be null.
txl_status read(txl_stream* stream, const int64_t* ids, size_t count, float* losses) {
  txl_model* model = stream->model;
  const Weights& w = model->runner.weights;
  if (w.input_width) return fail(TXL_BAD_INPUT, "this model takes vectors, not ids; use txl_step");
  TXL_TRY(check_ids(w, ids, count));
  const int longest = int(least<size_t>(count, w.segment_len));
  Lock lock(model);
  TXL_TRY(lock.status);
  TXL_TRY(model->body.reserve(1, longest));
  TXL_TRY(model->hidden.reserve(size_t(longest) * w.hidden_width));
  if (losses && count) {
    TXL_TRY(model->head.reserve(longest));
    losses[0] = 0;
    if (stream->predicts) model->head.losses(stream->last_hidden(), 1, ids, losses);
  }
  for (size_t done = 0; done < count; done += longest) {
    const int64_t length = least<size_t>(longest, count - done);
    step_checked(model,
                 {1, length, &stream, &length, ids + done, nullptr, model->hidden.data(), 0});
    const int64_t following = least<size_t>(length, count - done - 1);
    if (losses)
      model->head.losses(model->hidden.data(), following, ids + done + 1, losses + done + 1);
  }
  return TXL_OK;
}

// SplitMix64.
double uniform(uint64_t& state) {
  uint64_t z = state += 0x9e3779b97f4a7c15;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
  z = (z ^ z >> 27) * 0x94d049bb133111eb;
  return double((z ^ z >> 31) >> 11) * 0x1p-53;
}

}  // namespace

txl_status txl_feed(txl_stream* stream, const int64_t* ids, size_t count) {
  TXL_TRY(given(stream && (ids || !count)));
  return read(stream, ids, count, nullptr);
}

txl_status txl_score(txl_stream* stream, const int64_t* ids, size_t count, float* losses) {
  TXL_TRY(given(stream && ((ids && losses) || !count)));
  TXL_TRY(check_head(stream->model->runner.weights));
  TXL_TRY(read(stream, ids, count, losses));
  for (size_t i = 0; i < count; ++i) {
    if (!isfinite(losses[i]))
      return fail(TXL_NOT_FINITE, "a loss is not finite; use a higher precision");
  }
  return TXL_OK;
}

txl_status txl_sample(txl_stream* stream, const txl_sampling* sampling, uint64_t* seed,
                      int64_t* id) {
  TXL_TRY(given(stream && sampling && seed && id));
  txl_model* model = stream->model;
  TXL_TRY(check_head(model->runner.weights));
  TXL_TRY(check_sampling(*sampling));
  if (!stream->predicts)
    return fail(TXL_BAD_INPUT, "a stream predicts nothing before its first token; feed a prompt");
  double uniforms[2 * kMostClusters];
  for (int i = 0; i < 2 * model->runner.weights.n_clusters; ++i) uniforms[i] = uniform(*seed);
  Lock lock(model);
  TXL_TRY(lock.status);
  TXL_TRY(model->sampler.start(stream->last_hidden(), nullptr));
  const double* next = uniforms;
  return model->sampler.sample(*sampling, next, *id);
}
