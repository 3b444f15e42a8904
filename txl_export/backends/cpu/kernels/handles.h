// What the C interface's two handles are, and the checks that its functions share.
#pragma once

#include <string.h>

#include "body.h"
#include "sampler.h"

namespace txl {
constexpr size_t kRecent = 256;
constexpr int64_t kMostSeen = int64_t{1} << 62;
}  // namespace txl

struct txl_model {
  txl::Runner runner{};
  txl::Body body{runner};
  txl::Head head{runner};
  txl::Sampler sampler{runner, head};
  txl::Array<float> hidden;  // for txl_feed and txl_score
  txl_info info{};
  uint64_t steps = 0;
  pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
  txl_model* next_open = nullptr;
};

struct txl_stream {
  txl_model* model;
  txl::Memory memory;
  uint64_t last_step = 0;        // to notice a stream that is in a batch twice
  bool predicts = false;         // whether `last_hidden` is known
  int64_t recent[txl::kRecent];  // the last ids, which a saved stream keeps for Python's penalties
  size_t n_recent = 0;

  void remember(const int64_t* ids, size_t count) {
    const size_t added = txl::least(count, txl::kRecent),
                 kept = txl::least(n_recent, txl::kRecent - added);
    memmove(recent, recent + n_recent - kept, sizeof *recent * kept);
    memcpy(recent + kept, ids + count - added, sizeof *recent * added);
    n_recent = kept + added;
  }

  // The last token's output, which lies after the struct.
  float* last_hidden() const { return reinterpret_cast<float*>(const_cast<txl_stream*>(this + 1)); }
};

namespace txl {

// Holds a model's lock, and the caller's register shapes. `status` says whether its threads run.
class Lock {
 public:
  explicit Lock(txl_model* model) : model_(model) {
    pthread_mutex_lock(&model->mutex);
    status = model->runner.team.start(model->runner.threads);
    model->runner.kernels->save_shapes(shapes_);
  }
  Lock(const Lock&) = delete;
  ~Lock() {
    model_->runner.kernels->restore_shapes(shapes_);
    pthread_mutex_unlock(&model_->mutex);
  }

  txl_status status;

 private:
  txl_model* model_;
  RegisterShapes shapes_;
};

inline txl_status given(bool all_there) {
  return all_there ? TXL_OK : fail(TXL_BAD_INPUT, "an argument is NULL; give every pointer");
}
txl_status check_ids(const Weights& weights, const int64_t* ids, size_t count);
txl_status check_head(const Weights& weights);
txl_status check_sampling(const txl_sampling& sampling);
// For a caller that holds the lock, has checked the batch, and has reserved the body.
void step_checked(txl_model* model, const txl_batch& batch);

}  // namespace txl
