/* Scores a prompt with a byte model, then continues it twice: from a fork, and from a saved stream.
 *
 *     generate BUNDLE PROMPT TOKENS [TEMPERATURE]
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "txl.h"

static void check(txl_status status) {
  if (status == TXL_OK) return;
  fprintf(stderr, "Error: %s\n", txl_error());
  exit((int)status);
}

static void* allocate(size_t bytes) {
  void* memory = malloc(bytes);
  if (!memory) exit(TXL_NO_MEMORY);
  return memory;
}

static void generate(txl_stream* stream, int tokens, double temperature) {
  const txl_sampling sampling = {.temperature = temperature, .top_k = 0, .top_p = 1};
  uint64_t seed = 1;
  for (int i = 0; i < tokens; ++i) {
    int64_t id;
    check(txl_sample(stream, &sampling, &seed, &id));
    check(txl_feed(stream, &id, 1));
    putchar((int)id);
  }
  putchar('\n');
}

int main(int count, char** arguments) {
  if (count < 4 || strlen(arguments[2]) < 2) {
    fprintf(stderr, "usage: %s BUNDLE PROMPT TOKENS [TEMPERATURE]\n", arguments[0]);
    return TXL_BAD_INPUT;
  }
  const txl_options options = {.threads = 2};
  txl_model* model;
  txl_stream *stream, *twin, *restored;
  check(txl_open(arguments[1], &options, &model));
  if (txl_describe(model)->vocab_size != 256) {
    fprintf(stderr, "Error: this example is for a model whose 256 ids are the bytes\n");
    return TXL_BAD_INPUT;
  }
  check(txl_stream_new(model, &stream));

  /* The demo model's ids are bytes. For other models, vocab.json maps text to ids. */
  const size_t length = strlen(arguments[2]);
  int64_t* ids = allocate(length * sizeof *ids);
  float* losses = allocate(length * sizeof *losses);
  for (size_t i = 0; i < length; ++i) ids[i] = (unsigned char)arguments[2][i];
  check(txl_score(stream, ids, length, losses));
  double total = 0;
  for (size_t i = 1; i < length; ++i) total += losses[i];
  printf("%.6f nats a token, on %s\n", total / (double)(length - 1),
         txl_describe(model)->instruction_set);

  const size_t bytes = txl_stream_saved_bytes(stream);
  void* saved = allocate(bytes);
  check(txl_stream_save(stream, saved, bytes));
  check(txl_stream_restore(model, saved, bytes, &restored));
  check(txl_stream_fork(stream, &twin));
  const double temperature = count > 4 ? atof(arguments[4]) : 0;
  generate(twin, atoi(arguments[3]), temperature);
  generate(restored, atoi(arguments[3]), temperature);

  txl_stream_free(restored);
  txl_stream_free(twin);
  txl_stream_free(stream);
  txl_close(model);
  free(saved);
  free(losses);
  free(ids);
  return 0;
}
