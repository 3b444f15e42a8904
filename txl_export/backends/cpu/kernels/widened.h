// Many queries share one fp32 copy of a head's fp16 memory. Results don't change.
#pragma once

#include "attention.h"

namespace txl {
namespace {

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
    const size_t key = i % strips * key_strip, value = i % strips * value_strip;
    widen(stored.keys.data + 2 * key, key_strip, keys + key);
    widen(stored.values.data + 2 * value, value_strip, values + value);
  }
  const size_t unseen = most(0, s.clamp - stored.remembered - stored.length) / kStrip * key_strip;
  widen(stored.positions.data + 2 * unseen, table_strips * key_strip - unseen, table + unseen);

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
  const bool widens = at.shape->format == Format::kFloat16 && queries.count >= kRowsToWiden;
  (widens ? attend_widened : attend_in_place)(at, queries, scratch);
}

}  // namespace
}  // namespace txl
