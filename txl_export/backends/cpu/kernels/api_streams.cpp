// Making, forking, saving and restoring streams.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <new>

#include "handles.h"

using namespace txl;

namespace {

constexpr int64_t kVersion = 2;

size_t hidden_bytes(const txl_model* model) { return 4 * size_t(model->info.hidden_width); }

// A saved stream's parts, wherever its format has them. `streams/snapshot.py` describes them.
struct Saved {
  int64_t seen = -1;
  Json recent, hidden, memory;
};

// The safetensors header has a fixed size, so that the data can be written before its checksum.
constexpr size_t kHeaderBytes = 768;

txl_status damaged() {
  return fail(TXL_BAD_INPUT, "this stream is truncated or altered; restore it from a copy");
}

txl_status other_model() {
  return fail(TXL_BAD_INPUT, "a different model saved this stream; open the bundle that saved it");
}

txl_status parse(const txl_model* model, const char* in, size_t bytes, Saved& saved) {
  const Safetensors file(in, bytes);
  int64_t version, wanted;
  if (!file.metadata["format"].is("txl-export state") || !file.metadata["version"].integer(version))
    return fail(TXL_BAD_INPUT, "this is not a saved stream; give what txl_stream_save wrote");
  if (version > kVersion)
    return fail(TXL_BAD_INPUT, "this stream has a newer format version; upgrade txl-export");
  if (!file.metadata["model"].is(model->runner.weights.file.model_id)) return other_model();
  uint32_t crc = 0;
  for (Json members = file.header.inside(); members;) {
    const Json name = members.take(), data = file.contents(members.take());
    if (name.size() < 8 || memcmp(name.start, "padding_", 8))
      crc = crc32(data.start, data.size(), crc);
  }
  auto tensor = [&](const char* name) { return file.contents(file.header[name]); };
  const Json seen = tensor("seen");
  if (!file.metadata["crc32"].integer(wanted) || crc != wanted || seen.size() != 8)
    return damaged();
  if (tensor("held") || (tensor("log_probs") && !tensor("hidden"))) {
    return fail(TXL_BAD_INPUT,
                "this stream holds half a word, or lacks its last hidden state; in Python, feed "
                "it more on the fused backend, and save it again");
  }
  saved = {0, tensor("recent"), tensor("hidden"), tensor("memory")};
  memcpy(&saved.seen, seen.start, 8);
  return TXL_OK;
}

// A header, the last token's output, the memory, and FNV-1a over the 32-bit words before it.
txl_status parse_format_1(const txl_model* model, const char* in, size_t bytes, Saved& saved) {
  struct {
    char magic[12];
    uint32_t predicts;
    int64_t identity, seen;
  } header;
  const size_t memory = sizeof header + hidden_bytes(model);
  if (bytes < memory + 8 || bytes % 4) return damaged();
  memcpy(&header, in, sizeof header);
  if (header.identity != strtoll(model->runner.weights.file.model_id, nullptr, 10))
    return other_model();
  uint64_t hash = 0xcbf29ce484222325;
  for (size_t at = 0; at < bytes - 8; at += 4) {
    uint32_t word;
    memcpy(&word, in + at, 4);
    hash = (hash ^ word) * 0x100000001b3;
  }
  const Json hidden{in + sizeof header, in + memory};
  saved = {header.seen, {}, header.predicts ? hidden : Json{}, {hidden.end, in + bytes - 8}};
  return memcmp(&hash, in + bytes - 8, 8) ? damaged() : TXL_OK;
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
  (*twin)->remember(stream->recent, stream->n_recent);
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
  Lock lock(stream->model);
  TXL_TRY(lock.status);
  stream->memory.set(stream->model->runner, seen, reinterpret_cast<const char*>(memory));
  return TXL_OK;
}

txl_status txl_stream_rewind(txl_stream* stream, int64_t seen) {
  TXL_TRY(given(stream));
  const int64_t undone = seen < 0 ? -1 : stream->memory.seen() - seen;
  if (undone < 0 || undone > stream->model->info.max_segment_len)
    return fail(TXL_BAD_INPUT, "no step began there; give the count from before the last step");
  stream->memory.rewind(seen);
  stream->predicts &= !undone;
  stream->n_recent -= least<size_t>(stream->n_recent, undone);
  return TXL_OK;
}

size_t txl_stream_saved_bytes(const txl_stream* stream) {
  if (!stream) return 0;
  const size_t floats = Memory::floats_for(stream->model->runner.weights, stream->memory.seen());
  return kHeaderBytes + 8 * (1 + stream->n_recent) +
         stream->predicts * hidden_bytes(stream->model) + 4 * floats;
}

txl_status txl_stream_save(const txl_stream* stream, void* buffer, size_t room) {
  TXL_TRY(given(stream && buffer));
  const size_t bytes = txl_stream_saved_bytes(stream);
  if (room < bytes)
    return fail(TXL_BAD_INPUT, "the buffer has %zu bytes; give it %zu", room, bytes);
  const Weights& w = stream->model->runner.weights;
  const int64_t seen = stream->memory.seen();
  const size_t hidden = 8 + 8 * stream->n_recent, end = bytes - kHeaderBytes;
  const size_t memory = hidden + stream->predicts * hidden_bytes(stream->model);
  char *const out = static_cast<char*>(buffer), *const data = out + kHeaderBytes;
  memcpy(data, &seen, 8);
  memcpy(data + 8, stream->recent, hidden - 8);
  memcpy(data + hidden, stream->last_hidden(), memory - hidden);
  stream->memory.get(data + memory);
  const uint64_t length = kHeaderBytes - 8;
  memcpy(out, &length, 8);
  const int used = snprintf(
      out + 8, length,
      R"({"__metadata__":{"format":"txl-export state","version":"%d","model":"%s","crc32":"%u"},)"
      R"("seen":{"dtype":"I64","shape":[1],"data_offsets":[0,8]},)"
      R"("recent":{"dtype":"I64","shape":[%zu],"data_offsets":[8,%zu]},)"
      R"("hidden":{"dtype":"F32","shape":[%zu],"data_offsets":[%zu,%zu]},)"
      R"("memory":{"dtype":"F32","shape":[%d,%d,%d,%d],"data_offsets":[%zu,%zu]}})",
      int(kVersion), w.file.model_id, crc32(data, end, 0), stream->n_recent, hidden,
      (memory - hidden) / 4, hidden, memory, 2 * w.n_layers, w.heads, w.remembered(seen),
      w.shape.d_head, memory, end);
  memset(out + 8 + used, ' ', length - used);
  return TXL_OK;
}

txl_status txl_stream_restore(txl_model* model, const void* buffer, size_t bytes,
                              txl_stream** out) {
  TXL_TRY(given(model && buffer && out));
  const char* const in = static_cast<const char*>(buffer);
  const bool old = bytes >= 12 && memcmp(in, "TXLSTATE\1\0\0\0", 12) == 0;
  Saved saved;
  TXL_TRY((old ? parse_format_1 : parse)(model, in, bytes, saved));
  if (saved.seen < 0 || saved.seen > kMostSeen || saved.recent.size() > 8 * kRecent ||
      (saved.hidden && saved.hidden.size() != hidden_bytes(model)) ||
      saved.memory.size() != 4 * Memory::floats_for(model->runner.weights, saved.seen)) {
    return damaged();
  }
  Lock lock(model);
  TXL_TRY(lock.status);
  TXL_TRY(txl_stream_new(model, out));
  txl_stream& stream = **out;
  stream.predicts = bool(saved.hidden), stream.n_recent = saved.recent.size() / 8;
  if (saved.recent) memcpy(stream.recent, saved.recent.start, saved.recent.size());
  if (saved.hidden) memcpy(stream.last_hidden(), saved.hidden.start, saved.hidden.size());
  stream.memory.set(model->runner, saved.seen, saved.memory.start);
  return TXL_OK;
}
