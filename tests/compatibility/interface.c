/* What programs that were compiled against txl.h rely on, on a 64-bit machine. Only add to it. */
#include "txl.h"

#define VALUE(name, value) _Static_assert(name == value, #name " has changed")
#define SIZE(type, bytes) _Static_assert(sizeof(type) == bytes, #type " has another size")
#define FIELD(type, offset, kind, name)                                                           \
  _Static_assert(offsetof(type, name) == offset && _Generic((type){0}.name, kind: 1, default: 0), \
                 #type "." #name " has another place or type")
#define FUNCTION(result, name, ...) result (*kept_##name)(__VA_ARGS__) = name

VALUE(TXL_OK, 0);
VALUE(TXL_NOT_FINITE, 1);
VALUE(TXL_BAD_INPUT, 2);
VALUE(TXL_UNAVAILABLE, 3);
VALUE(TXL_NO_MEMORY, 4);
SIZE(txl_status, 4);

SIZE(txl_options, 24);
FIELD(txl_options, 0, int, threads);
FIELD(txl_options, 8, const char*, memory_precision);
FIELD(txl_options, 16, const char*, instruction_set);

/* The library allocates this one, so it may grow at its end. */
FIELD(txl_info, 0, int64_t, vocab_size);
FIELD(txl_info, 8, int64_t, input_width);
FIELD(txl_info, 16, int64_t, hidden_width);
FIELD(txl_info, 24, int64_t, max_segment_len);
FIELD(txl_info, 32, int64_t, clusters);
FIELD(txl_info, 40, int64_t, stream_bytes);
FIELD(txl_info, 48, const char*, memory_precision);
FIELD(txl_info, 56, const char*, instruction_set);

SIZE(txl_sampling, 24);
FIELD(txl_sampling, 0, double, temperature);
FIELD(txl_sampling, 8, int64_t, top_k);
FIELD(txl_sampling, 16, double, top_p);

SIZE(txl_batch, 64);
FIELD(txl_batch, 0, int64_t, rows);
FIELD(txl_batch, 8, int64_t, length);
FIELD(txl_batch, 16, txl_stream* const*, streams);
FIELD(txl_batch, 24, const int64_t*, lengths);
FIELD(txl_batch, 32, const void*, inputs);
FIELD(txl_batch, 40, const int64_t*, token_types);
FIELD(txl_batch, 48, float*, hidden);
FIELD(txl_batch, 56, int64_t, peek);

FUNCTION(const char*, txl_error, void);
FUNCTION(const char*, txl_instruction_set, int);
FUNCTION(txl_status, txl_open, const char*, const txl_options*, txl_model**);
FUNCTION(txl_status, txl_open_unchecked, const char*, const txl_options*, txl_model**);
FUNCTION(void, txl_close, txl_model*);
FUNCTION(const txl_info*, txl_describe, const txl_model*);
FUNCTION(txl_status, txl_stream_new, txl_model*, txl_stream**);
FUNCTION(txl_status, txl_stream_fork, const txl_stream*, txl_stream**);
FUNCTION(void, txl_stream_free, txl_stream*);
FUNCTION(int64_t, txl_stream_seen, const txl_stream*);
FUNCTION(size_t, txl_stream_saved_bytes, const txl_stream*);
FUNCTION(txl_status, txl_stream_save, const txl_stream*, void*, size_t);
FUNCTION(txl_status, txl_stream_restore, txl_model*, const void*, size_t, txl_stream**);
FUNCTION(txl_status, txl_feed, txl_stream*, const int64_t*, size_t);
FUNCTION(txl_status, txl_score, txl_stream*, const int64_t*, size_t, float*);
FUNCTION(txl_status, txl_sample, txl_stream*, const txl_sampling*, uint64_t*, int64_t*);
FUNCTION(txl_status, txl_step, txl_model*, const txl_batch*);
FUNCTION(txl_status, txl_stream_rewind, txl_stream*, int64_t);
FUNCTION(txl_status, txl_losses, txl_model*, const float*, int64_t, const int64_t*, float*);
FUNCTION(txl_status, txl_cluster, txl_model*, const float*, int64_t, int64_t, float*, int64_t);
FUNCTION(txl_status, txl_draw, txl_model*, const float*, const float*, const txl_sampling*,
         const double*, int64_t*);
FUNCTION(txl_status, txl_top, txl_model*, const float*, const float*, int64_t, int64_t*, float*);
FUNCTION(txl_status, txl_stream_get_memory, const txl_stream*, float*, size_t);
FUNCTION(txl_status, txl_stream_set_memory, txl_stream*, int64_t, const float*, size_t);
