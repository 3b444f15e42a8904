// Opening and closing models, and keeping them sound across fork().
#include <stdlib.h>

#include <new>

#include "handles.h"

namespace {

pthread_mutex_t list_mutex = PTHREAD_MUTEX_INITIALIZER;
txl_model* open_models = nullptr;

// A fork waits for running steps, so that the child finds no memory half written.
void before_fork() {
  pthread_mutex_lock(&list_mutex);
  for (txl_model* m = open_models; m; m = m->next_open) pthread_mutex_lock(&m->mutex);
}

void after_fork() {
  for (txl_model* m = open_models; m; m = m->next_open) pthread_mutex_unlock(&m->mutex);
  pthread_mutex_unlock(&list_mutex);
}

void after_fork_in_child() {
  for (txl_model* m = open_models; m; m = m->next_open) m->runner.team.forget_threads();
  after_fork();
}

txl_status open_model(const char* bundle, const txl_options* options, bool check, txl_model** out) {
  TXL_TRY(txl::given(bundle && out));
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] { pthread_atfork(before_fork, after_fork, after_fork_in_child); });
  void* room = nullptr;
  if (posix_memalign(&room, alignof(txl_model), sizeof(txl_model))) {
    return txl::fail(TXL_NO_MEMORY, "there is no memory for a model");
  }
  txl_model* model = new (room) txl_model;
  if (txl_status status = model->runner.open(bundle, options ? *options : txl_options{}, check)) {
    txl_close(model);
    return status;
  }
  const txl::Weights& w = model->runner.weights;
  model->info = {w.vocab_size,
                 w.input_width,
                 w.hidden_width,
                 w.max_segment_len,
                 w.n_clusters,
                 int64_t(txl::Memory::bytes_for(w)),
                 txl::precision_name(w.shape.format),
                 model->runner.kernels->name};
  pthread_mutex_lock(&list_mutex);
  model->next_open = open_models, open_models = model;
  pthread_mutex_unlock(&list_mutex);
  *out = model;
  return TXL_OK;
}

}  // namespace

txl_status txl_open(const char* bundle, const txl_options* options, txl_model** out) {
  return open_model(bundle, options, true, out);
}

txl_status txl_open_unchecked(const char* bundle, const txl_options* options, txl_model** out) {
  return open_model(bundle, options, false, out);
}

void txl_close(txl_model* model) {
  if (!model) return;
  pthread_mutex_lock(&list_mutex);
  txl_model** link = &open_models;
  while (*link && *link != model) link = &(*link)->next_open;
  if (*link) *link = model->next_open;
  pthread_mutex_unlock(&list_mutex);
  model->~txl_model();
  free(model);
}

const txl_info* txl_describe(const txl_model* model) { return model ? &model->info : nullptr; }
