// Many queries share one fp32 copy of a head's 16-bit memory. Results don't change.
#pragma once

#include "attention.h"

namespace txl {
namespace {

template <Format format>
void attend_widened(const Attention& stored, Span queries, float* scratch) {
  AttentionShape s = *stored.shape;
  const size_t key_strip = size_t(s.d_head) * kStrip,
               value_strip = size_t(round_up(s.d_head, kLane)) * kStrip;
  const int strips = s.ring / kStrip, table_strips = ceil_div(s.distances, kStrip);
  float* const keys = scratch + attention_scratch_floats(s);
  float *const values = keys + strips * key_strip, *const table = values + strips * value_strip;

  // Only what the segment can see, which is little while a stream is young.
  const int first = (stored.start - stored.remembered) / kStrip;
  const int end = least(first + strips, ceil_div(stored.start + stored.length, kStrip));
  for (int i = first; i < end; ++i) {
    const size_t strip = i % strips, value = strip * value_strip;
    widen<format>(stored.keys.data + strip * key_strip_bytes(s), s.d_head, kStrip,
                  keys + strip * key_strip);
    widen<format>(stored.values.data + 2 * value, kStrip, value_strip / kStrip, values + value);
  }
  for (int i = most(0, s.clamp - stored.remembered - stored.length) / kStrip; i < table_strips;
       ++i) {
    widen<format>(stored.positions.data + i * key_strip_bytes(s), s.d_head, kStrip,
                  table + i * key_strip);
  }

  Attention at = stored;
  s.format = Format::kFloat32, at.shape = &s;
  at.keys.data = reinterpret_cast<char*>(keys);
  at.values.data = reinterpret_cast<char*>(values);
  at.positions.data = reinterpret_cast<char*>(table);
  if (at.next_memory) at.next_memory += intptr_t(stored.keys.data) - intptr_t(keys);
  if (at.next_positions) at.next_positions += intptr_t(stored.positions.data) - intptr_t(table);
  attend_in_place(at, queries, scratch);
}

void attend(const Attention& at, Span queries, float* scratch) {
  if (!widens(at.shape->format, queries.count)) return attend_in_place(at, queries, scratch);
  const bool half = at.shape->format == Format::kFloat16;
  (half ? attend_widened<Format::kFloat16> : attend_widened<Format::kBfloat16>)(at, queries,
                                                                                scratch);
}

}  // namespace
}  // namespace txl
