/* Runs a txl-export bundle on the CPU, with no Python.
 *
 * A function that can fail returns a txl_status, and txl_error() then says why. A failed call
 * changes no stream. Threads may share a model: their calls run one at a time. A stream is for one
 * thread at a time. A model keeps working in a child process after fork().
 */
#ifndef TXL_H
#define TXL_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#pragma GCC visibility push(default)

typedef struct txl_model txl_model;
typedef struct txl_stream txl_stream;

typedef enum {
  TXL_OK = 0,
  TXL_NOT_FINITE = 1,  /* the model gave NaN or infinity */
  TXL_BAD_INPUT = 2,   /* an argument or a file can't be used */
  TXL_UNAVAILABLE = 3, /* this machine lacks an instruction set, or can't start the threads */
  TXL_NO_MEMORY = 4
} txl_status;

/* One line about this thread's last failure. */
const char* txl_error(void);

/* The instruction sets that this machine can run, best first. NULL after the last. */
const char* txl_instruction_set(int index);

/* ---- Models ---- */

/* All zeros gives one thread, and the defaults. */
typedef struct {
  int threads;
  const char* memory_precision; /* "fp32", "fp16", "bf16" or "int8" */
  const char* instruction_set;
} txl_options;

typedef struct {
  int64_t vocab_size;      /* 0 for a model without a vocabulary */
  int64_t input_width;     /* 0 for a model that takes ids */
  int64_t hidden_width;    /* of each token's output in txl_step */
  int64_t max_segment_len; /* the longest row of txl_step */
  int64_t clusters;        /* of the adaptive softmax */
  int64_t stream_bytes;    /* one stream's memory, once it is full */
  const char* memory_precision;
  const char* instruction_set;
} txl_info;

/* `bundle` is the bundle's folder. Its fused.bin is mapped, and must not change while it is open.
 * It is checked against the SHA-256 in manifest.json. `options` may be NULL.
 */
txl_status txl_open(const char* bundle, const txl_options* options, txl_model** model);
/* For a host that has verified the SHA-256 itself. Sizes and offsets are still checked. */
txl_status txl_open_unchecked(const char* bundle, const txl_options* options, txl_model** model);
/* Free the model's streams first. */
void txl_close(txl_model* model);
const txl_info* txl_describe(const txl_model* model);

/* ---- Streams ---- */

txl_status txl_stream_new(txl_model* model, txl_stream** stream);
txl_status txl_stream_fork(const txl_stream* stream, txl_stream** twin);
void txl_stream_free(txl_stream* stream);
int64_t txl_stream_seen(const txl_stream* stream);

/* A saved stream opens on any CPU, in any memory precision, with the bundle that saved it. It has
 * the format of Python's Stream.save, so each opens the other's. */
size_t txl_stream_saved_bytes(const txl_stream* stream);
txl_status txl_stream_save(const txl_stream* stream, void* buffer, size_t bytes);
txl_status txl_stream_restore(txl_model* model, const void* buffer, size_t bytes,
                              txl_stream** stream);

/* Read any number of ids, in the bundle's segments. */
txl_status txl_feed(txl_stream* stream, const int64_t* ids, size_t count);
/* The same, with each id's loss in nats. A stream's very first id has none, and gets 0. A loss that
 * isn't finite is reported after the ids have been read. */
txl_status txl_score(txl_stream* stream, const int64_t* ids, size_t count, float* losses);

/* Temperature first, then top-k, then top-p. */
typedef struct {
  double temperature; /* 0 is greedy */
  int64_t top_k;      /* 0 is off */
  double top_p;       /* 1 is off */
} txl_sampling;

/* Draws the next id, which the stream hasn't read until it is fed. Each call advances `seed`.
 * A seed gives the tokens that it gives in Python. */
txl_status txl_sample(txl_stream* stream, const txl_sampling* sampling, uint64_t* seed,
                      int64_t* id);

/* ---- Batches and the head, for hosts that schedule streams themselves ---- */

typedef struct {
  int64_t rows, length;
  txl_stream* const* streams; /* one for each row, all different */
  const int64_t* lengths;     /* each row's real tokens, from 0 to `length` */
  const void* inputs;         /* int64 [rows, length], or float [rows, length, input_width] */
  const int64_t* token_types; /* [rows, length], or NULL for zeros */
  float* hidden;              /* the result, [rows, length, hidden_width]; padding isn't written */
  int64_t peek;               /* if not 0, every row continues streams[0], which doesn't change */
} txl_batch;

txl_status txl_step(txl_model* model, const txl_batch* batch);
/* Undoes a stream's last step, which began at `seen`. It predicts nothing until it reads more. */
txl_status txl_stream_rewind(txl_stream* stream, int64_t seen);

/* `hidden` is [rows, hidden_width], from txl_step. */
txl_status txl_losses(txl_model* model, const float* hidden, int64_t rows, const int64_t* targets,
                      float* losses);
/* Log-probabilities within one cluster of the adaptive softmax, [rows, columns]. Cluster 0 is the
 * head: its shortlist, then the total of each other cluster. */
txl_status txl_cluster(txl_model* model, const float* hidden, int64_t rows, int64_t cluster,
                       float* log_probs, int64_t columns);
/* These two take one row and its cluster 0, and compute only the other clusters that matter.
 * txl_draw needs two uniforms in [0, 1) for each cluster, and gives the id and how many it used. */
txl_status txl_draw(txl_model* model, const float* hidden, const float* head,
                    const txl_sampling* sampling, const double* uniforms, int64_t id_and_used[2]);
txl_status txl_top(txl_model* model, const float* hidden, const float* head, int64_t k,
                   int64_t* ids, float* log_probs);

/* A stream's memory, oldest first: float [layers, 2 (keys, values), heads, remembered, d_head].
 * txl_stream_set_memory takes a new stream. */
txl_status txl_stream_get_memory(const txl_stream* stream, float* memory, size_t count);
txl_status txl_stream_set_memory(txl_stream* stream, int64_t seen, const float* memory,
                                 size_t count);

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif
#endif
