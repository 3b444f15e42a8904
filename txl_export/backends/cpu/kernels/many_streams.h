// Attention for one token of each of a few streams, whose time goes into reading their memories.
#pragma once

#include "attention.h"
#include "ring.h"

namespace txl {
namespace {

// How far prefetching runs ahead. With a longer lead, lines would leave the cache unused.
constexpr int kLeastLead = 32 << 10, kMostLead = 128 << 10;

template <Format format>
class ManyStreams {
  using Block = Queries<format>;

 public:
  ManyStreams(const Attention* lone, int count, float* scratch)
      : lone_(lone), count_(count), s_(*lone->shape), scratch_(scratch) {}

  void attend() {
    int first_column = s_.clamp;
    for (int i = 0; i < count_; ++i) {
      const Block query(lone_[i], {0, 1}, scratch_);
      query.list_memory(memories_);
      first_column = least(first_column, query.first_column());
    }
    share_positions(first_column, round_up(s_.clamp + 1, kLane));
    for (int i = 0; i < count_; ++i) {
      remember(lone_[i], scratch_);
      if (lone_[i].keys.scales) prefetch(lone_[i].keys.scales, 0, 8 * s_.ring);
      Block query(lone_[i], {0, 1}, scratch_, terms(i));
      query.template score_keys<1>(0, 1, &memories_, scratch_);
      query.template mix<1>({0, round_up(s_.d_head, kLane)}, &memories_);
    }
  }

 private:
  float* terms(int i) const {
    return scratch_ + attention_scratch_floats(s_) + i * term_floats(s_);
  }

  // The queries share each pass over the table. Prefetching gains its lead during the first.
  void share_positions(int first, int end) {
    const int strip = int(key_strip_bytes(s_));
    const int middle = least(end, (first / kStrip + ceil_div(kMostLead, strip)) * kStrip);
    for (int i = 0; i < count_; i += Block::kMost) {
      const Block block(*lone_, {i, least(Block::kMost, count_ - i)}, scratch_, terms(i));
      if (i == 0) block.score_positions(first, middle, &memories_);
      if (const int from = i ? first : middle; from < end) {
        block.score_positions(from, end, Ahead{0, 0, 1});
      }
    }
    memories_.get_ahead_by(kLeastLead - ceil_div(middle - first, kStrip) * strip);
  }

  const Attention* const lone_;
  const int count_;
  const AttentionShape& s_;
  float* const scratch_;
  ReadAhead memories_;
};

void attend_each(const Attention* lone, int count, float* scratch) {
  in_format(lone->shape->format,
            [&](auto tag) { ManyStreams<decltype(tag)::value>(lone, count, scratch).attend(); });
}

}  // namespace
}  // namespace txl
