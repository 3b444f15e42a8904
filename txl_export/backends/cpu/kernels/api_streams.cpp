// Making, forking, saving and restoring streams.
#include <stdlib.h>
#include <string.h>

#include <new>

#include "handles.h"

using txl::fail;
using txl::given;
using txl::Memory;

namespace {

constexpr char kMagic[8] = {'T', 'X', 'L', 'S', 'T', 'A', 'T', 'E'};
constexpr uint32_t kVersion = 1;
constexpr int64_t kMostSeen = int64_t{1} << 62;

// Then come the last token's output and the memory, as floats, and a checksum of all before it.
struct Saved {
  char magic[8];
  uint32_t version, predicts;
  int64_t identity, seen;
};

size_t hidden_bytes(const txl_model* model) { return 4 * size_t(model->info.hidden_width); }

size_t saved_bytes(const txl_model* model, int64_t seen) {
  return sizeof(Saved) + hidden_bytes(model) + 4 * Memory::floats_for(model->runner.weights, seen) +
         8;
}

// FNV-1a, over 32-bit words.
uint64_t checksum(const char* data, size_t bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (uint32_t word; bytes; data += 4, bytes -= 4) {
    memcpy(&word, data, 4);
    hash = (hash ^ word) * 0x100000001b3;
  }
  return hash;
}

txl_status check_count(const txl_stream* stream, int64_t seen, size_t count) {
  const size_t wanted = Memory::floats_for(stream->model->runner.weights, seen);
  if (count == wanted) return TXL_OK;
  return fail(TXL_BAD_INPUT, "the memory has %zu floats; give room for %zu", count, wanted);
}

}  // namespace

txl_status txl_stream_new(txl_model* model, txl_stream** out) {
  TXL_TRY(given(model && out));
  void* room = calloc(1, sizeof(txl_stream) + hidden_bytes(model));
  if (!room) return fail(TXL_NO_MEMORY, "there is no memory for another stream");
  txl_stream* stream = new (room) txl_stream;
  stream->model = model;
  const txl_status status = stream->memory.allocate(model->runner.weights);
  if (status) txl_stream_free(stream);
  if (!status) *out = stream;
  return status;
}

txl_status txl_stream_fork(const txl_stream* stream, txl_stream** twin) {
  TXL_TRY(given(stream));
  TXL_TRY(txl_stream_new(stream->model, twin));
  (*twin)->memory.copy_from(stream->memory);
  (*twin)->predicts = stream->predicts;
  memcpy((*twin)->last_hidden(), stream->last_hidden(), hidden_bytes(stream->model));
  return TXL_OK;
}

void txl_stream_free(txl_stream* stream) {
  if (stream) stream->~txl_stream();
  free(stream);
}

int64_t txl_stream_seen(const txl_stream* stream) { return stream ? stream->memory.seen() : 0; }

txl_status txl_stream_get_memory(const txl_stream* stream, float* memory, size_t count) {
  TXL_TRY(given(stream && memory));
  TXL_TRY(check_count(stream, stream->memory.seen(), count));
  stream->memory.get(reinterpret_cast<char*>(memory));
  return TXL_OK;
}

txl_status txl_stream_set_memory(txl_stream* stream, int64_t seen, const float* memory,
                                 size_t count) {
  TXL_TRY(given(stream && memory));
  if (stream->memory.seen() || seen < 0 || seen > kMostSeen) {
    return fail(TXL_BAD_INPUT, "a memory takes a new stream, and a count of tokens from 0 up");
  }
  TXL_TRY(check_count(stream, seen, count));
  txl::Turn turn(stream->model);
  TXL_TRY(turn.status);
  stream->memory.set(stream->model->runner, seen, reinterpret_cast<const char*>(memory));
  return TXL_OK;
}

size_t txl_stream_saved_bytes(const txl_stream* stream) {
  return stream ? saved_bytes(stream->model, stream->memory.seen()) : 0;
}

txl_status txl_stream_save(const txl_stream* stream, void* buffer, size_t room) {
  TXL_TRY(given(stream && buffer));
  const size_t bytes = txl_stream_saved_bytes(stream);
  if (room < bytes)
    return fail(TXL_BAD_INPUT, "the buffer has %zu bytes; give it %zu", room, bytes);
  Saved header{{},
               kVersion,
               stream->predicts,
               stream->model->runner.weights.identity,
               stream->memory.seen()};
  memcpy(header.magic, kMagic, sizeof kMagic);
  char* const out = static_cast<char*>(buffer);
  memcpy(out, &header, sizeof header);
  memcpy(out + sizeof header, stream->last_hidden(), hidden_bytes(stream->model));
  stream->memory.get(out + sizeof header + hidden_bytes(stream->model));
  const uint64_t sum = checksum(out, bytes - 8);
  memcpy(out + bytes - 8, &sum, 8);
  return TXL_OK;
}

txl_status txl_stream_restore(txl_model* model, const void* buffer, size_t bytes,
                              txl_stream** out) {
  TXL_TRY(given(model && buffer && out));
  const char* const in = static_cast<const char*>(buffer);
  Saved header{};
  if (bytes >= sizeof header) memcpy(&header, in, sizeof header);
  if (memcmp(header.magic, kMagic, sizeof kMagic) != 0) {
    return fail(TXL_BAD_INPUT, "this is not a saved stream; give what txl_stream_save wrote");
  }
  if (header.version > kVersion) {
    return fail(TXL_BAD_INPUT, "this stream has format version %u; upgrade txl-export",
                header.version);
  }
  if (header.identity != model->runner.weights.identity) {
    return fail(TXL_BAD_INPUT,
                "a different model saved this stream; open the bundle that saved it");
  }
  bool whole =
      header.seen >= 0 && header.seen <= kMostSeen && bytes == saved_bytes(model, header.seen);
  if (whole) {
    const uint64_t sum = checksum(in, bytes - 8);
    whole = memcmp(&sum, in + bytes - 8, 8) == 0;
  }
  if (!whole)
    return fail(TXL_BAD_INPUT, "this stream is truncated or altered; restore it from a copy");
  txl::Turn turn(model);
  TXL_TRY(turn.status);
  TXL_TRY(txl_stream_new(model, out));
  (*out)->predicts = header.predicts;
  memcpy((*out)->last_hidden(), in + sizeof header, hidden_bytes(model));
  (*out)->memory.set(model->runner, header.seen, in + sizeof header + hidden_bytes(model));
  return TXL_OK;
}
