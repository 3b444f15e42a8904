#include "memory.h"

#include <string.h>

#include "elements.h"

namespace txl {
namespace {

constexpr struct {
  const char* name;
  Format format;
} kPrecisions[] = {{"fp32", Format::kFloat32},
                   {"fp16", Format::kFloat16},
                   {"bf16", Format::kBfloat16},
                   {"int8", Format::kScaledInt8}};

}  // namespace

txl_status parse_precision(const char* name, Format& format) {
  for (const auto& precision : kPrecisions) {
    if (strcmp(name, precision.name) == 0) return format = precision.format, TXL_OK;
  }
  return fail(TXL_BAD_INPUT, "the memory precision is '%.40s'; give fp32, fp16, bf16 or int8",
              name);
}

const char* precision_name(Format format) {
  for (const auto& precision : kPrecisions) {
    if (format == precision.format) return precision.name;
  }
  return nullptr;
}

Memory::Layout::Layout(const AttentionShape& s)
    : values(s.ring / kStrip * key_strip_bytes(s)),
      scales(values + lines_of(s.format, s.ring) * value_line(s)),
      end(scales + (s.format == Format::kScaledInt8 ? 8 * s.ring : 0)) {}

size_t Memory::bytes_for(const Weights& w) { return Layout(w.shape).end * w.n_layers * w.heads; }

size_t Memory::floats_for(const Weights& w, int64_t seen) {
  return size_t{2} * w.n_layers * w.d_attention() * w.remembered(seen);
}

txl_status Memory::allocate(const Weights& weights) {
  weights_ = &weights;
  TXL_TRY(pages_.reserve(bytes_for(weights)));
  pages_.avoid_huge_pages();
  return TXL_OK;
}

char* Memory::ring(int layer, int head) const {
  return pages_.data() + (layer * weights_->heads + head) * Layout(weights_->shape).end;
}

Keys Memory::keys(int layer, int head) const {
  const Layout at(weights_->shape);
  char* data = ring(layer, head);
  return {data, at.end > at.scales ? reinterpret_cast<float*>(data + at.scales) : nullptr};
}

Values Memory::values(int layer, int head) const {
  const Keys k = keys(layer, head);
  return {k.data + Layout(weights_->shape).values,
          k.scales ? k.scales + weights_->shape.ring : nullptr};
}

// A young stream holds only the pages that it has written. Once it is full, huge ones take no more
// room and read faster, which is worth one copy.
void Memory::advance(int tokens) {
  const int ring = weights_->shape.ring;
  if (seen_ < ring && seen_ + tokens >= ring) pages_.prefer_huge_pages(true);
  seen_ += tokens;
}

void Memory::start_at(int64_t seen) {
  seen_ = seen;
  if (seen >= weights_->shape.ring / 8 * 7) pages_.prefer_huge_pages();
}

void Memory::copy_from(const Memory& other) {
  start_at(other.seen_);
  const AttentionShape& s = weights_->shape;
  const Layout at(s);
  const size_t strips = s.ring / kStrip;
  const size_t used = ceil_div<int64_t>(least<int64_t>(seen_, s.ring), kStrip);
  for (size_t start = 0; start < pages_.size(); start += at.end) {
    auto copy = [&](size_t from, size_t bytes) {
      memcpy(pages_.data() + start + from, other.pages_.data() + start + from, bytes);
    };
    copy(0, at.values / strips * used);
    copy(at.values, (at.scales - at.values) / strips * used);
    copy(at.scales, at.end - at.scales);
  }
}

int Memory::slot_of(int state) const {
  const int ring = weights_->shape.ring;
  return int(seen_ % ring + ring - weights_->remembered(seen_) + state) % ring;
}

void Memory::set(Runner& runner, int64_t seen, const char* floats) {
  start_at(seen);
  const Weights& w = *weights_;
  const int count = w.remembered(seen), first_real = count - int(least<int64_t>(seen, count));
  const size_t row = 4 * size_t(w.shape.d_head), head_bytes = count * row;
  runner.team.run(w.n_layers * w.heads, count * row > 1024, [&](int task, int thread) {
    const int layer = task / w.heads, head = task % w.heads;
    const char* k = floats + (2 * layer * w.heads + head) * head_bytes;
    const char* v = k + w.heads * head_bytes;
    float *aligned = runner.scratch(thread), *scratch = aligned + round_up(w.shape.d_head, kLane);
    for (int i = first_real; i < count; ++i) {
      memcpy(aligned, k + i * row, row);
      runner.kernels->put_key(w.shape, keys(layer, head), slot_of(i), aligned, scratch);
      memcpy(aligned, v + i * row, row);
      runner.kernels->put_value(w.shape, values(layer, head), slot_of(i), aligned, scratch);
    }
  });
}

void Memory::get(char* floats) const {
  const Weights& w = *weights_;
  const AttentionShape& s = w.shape;
  const int count = w.remembered(seen_);
  const ptrdiff_t line = value_line(s);
  const size_t head_bytes = size_t{4} * count * s.d_head, strip = key_strip_bytes(s);
  for (int task = 0; task < w.n_layers * w.heads; ++task) {
    const int layer = task / w.heads, head = task % w.heads;
    const Keys k = keys(layer, head);
    const Values v = values(layer, head);
    char* out = floats + (2 * layer * w.heads + head) * head_bytes;
    for (int i = 0; i < count; ++i) {
      const int slot = slot_of(i);
      const float key_scale = k.scales ? k.scales[slot] : 1,
                  value_scale = v.scales ? v.scales[slot] : 1;
      const char* key_strip = k.data + slot / kStrip * strip;
      in_format(s.format, [&](auto tag) {
        constexpr Format format = decltype(tag)::value;
        for (int f = 0; f < s.d_head; ++f, out += 4) {
          const float key =
              key_scale * element(key_format(format), key_strip,
                                  kStrip * column_bytes(key_format(format)), f, slot % kStrip);
          const float value = value_scale * element(format, v.data, line, slot, f);
          memcpy(out, &key, 4);
          memcpy(out + w.heads * head_bytes, &value, 4);
        }
      });
    }
  }
}

}  // namespace txl
