/* Runs one stream through the library on another CPU, for test_programs.py.
 *
 *     driver BUNDLE INSTRUCTION_SET MEMORY_PRECISION THREADS < steps > results
 *
 * A step is its length, its inputs, its token types and its targets. Its results are hidden states
 * and, for a bundle with a head, losses.
 */
#include <stdio.h>
#include <stdlib.h>

#include "txl.h"

static int64_t inputs[8192], types[64], targets[64];
static float hidden[8192], losses[64];

int main(int count, char** arguments) {
  for (int i = 0; txl_instruction_set(i); ++i) fprintf(stderr, "%s\n", txl_instruction_set(i));
  if (count < 5) return 0;
  const txl_options options = {atoi(arguments[4]), arguments[3], arguments[2]};
  txl_model* model;
  txl_stream* stream;
  if (txl_open(arguments[1], &options, &model) || txl_stream_new(model, &stream)) return 1;
  const txl_info* info = txl_describe(model);
  for (int64_t length; fread(&length, 8, 1, stdin);) {
    const size_t n = (size_t)length, each = info->input_width ? 4 * (size_t)info->input_width : 8;
    if (fread(inputs, each, n, stdin) + fread(types, 8, n, stdin) + fread(targets, 8, n, stdin) !=
        3 * n) {
      return 1;
    }
    const txl_batch batch = {1, length, &stream, &length, inputs, types, hidden, 0};
    if (txl_step(model, &batch)) return 1;
    fwrite(hidden, 4 * (size_t)info->hidden_width, n, stdout);
    if (!txl_losses(model, hidden, length, targets, losses)) fwrite(losses, 4, n, stdout);
  }
  return 0;
}
