#include "attention_round.h"

#include <string.h>

namespace txl {

constexpr int kQueriesToSplit = 12;  // two tiles' rows

void AttentionRound::run() const {
  const int threads = runner.threads, parts = ceil_div(2 * threads, units());
  auto even = [&](int tasks) { return tasks >= 4 * threads || tasks % threads == 0; };
  if (!one_memory && rows == count && count > 1) {
    const int blocks = ceil_div(count, kStreamsAtOnce);
    if (even(blocks * runner.weights.heads)) return by_streams(blocks);
  }
  if (!one_memory && !even(units()) && rows >= kQueriesToSplit * count)
    return by_queries(most(parts, 2));
  if (!one_memory && rows == count && 2 * units() <= threads) return by_keys(threads / units());
  by_heads();
}

Attention AttentionRound::describe(const Segment& segment, int head) const {
  const Weights& w = runner.weights;
  const Layer& weights = w.layers[layer];
  const AttentionShape& s = w.shape;
  const int64_t seen = segment.memory->seen();
  return {&s,
          segment.memory->keys(layer, head),
          runner.positions(layer, head),
          segment.memory->values(layer, head),
          weights.position_bias + head * round_up(s.distances, kLane),
          weights.type_keys ? weights.type_keys + head * (s.d_head + 1) : nullptr,
          segment.types,
          int(seen % s.ring) + s.ring,
          segment.length,
          w.remembered(seen),
          {projected.data + segment.first * projected.stride + head * s.d_head, projected.stride},
          {attended.data + segment.first * attended.stride + head * s.d_head, attended.stride},
          w.d_attention(),
          0,
          0};
}

// Spare slots meet later products with a weight of 0, which wouldn't cancel an infinity.
void AttentionRound::forget(const Attention& at, int thread) const {
  float *zeros = runner.scratch(thread), *scratch = zeros + round_up(at.shape->d_head, kLane);
  memset(zeros, 0, 4 * size_t(at.shape->d_head));
  for (int i = 0; i < at.length; ++i) {
    runner.kernels->put_value(*at.shape, at.values, (at.start + i) % at.shape->ring, zeros,
                              scratch);
  }
}

void AttentionRound::remember_all() const {
  const bool shared = int64_t{rows} * runner.weights.d_attention() >= Runner::kRowWorkToShare;
  runner.team.run(units(), shared, [&](int task, int thread) {
    runner.kernels->remember(unit(task), runner.scratch(thread));
  });
}

bool AttentionRound::worth_sharing() const {
  const Weights& w = runner.weights;
  const int64_t span = w.remembered(segments[0].memory->seen()) + segments[0].length;
  return 8 * span * rows * w.d_attention() >= Runner::kBytesToShare;
}

// Streams come within heads, so that a head's position table stays in the cache.
void AttentionRound::by_heads() const {
  const Weights& w = runner.weights;
  const int run = one_memory ? count : 1, tasks = units() / run;
  const bool shared = worth_sharing();
  runner.team.run(tasks, shared, [&](int task, int thread) {
    const int own_end = shared ? runner.team.first_task(thread + 1, tasks) : tasks;
    const bool own = task < own_end && task >= runner.team.first_task(thread, tasks);
    for (int index = task * run; index < (task + 1) * run; ++index) {
      Attention at = unit(index);
      auto distance = [](const char* to, const char* from) {
        return intptr_t(to) - intptr_t(from);
      };
      if (own && index + 1 < own_end * run) {
        const Attention next = unit(index + 1);
        at.next_memory = distance(next.keys.data, at.keys.data);
        at.next_positions = distance(next.positions.data, at.positions.data);
      } else if (own) {
        const char* strip = runner.first_strip(w.layers[layer].attention.matrix, rows, thread);
        at.next_memory = distance(strip, at.keys.data);
      }
      runner.kernels->remember(at, runner.scratch(thread));
      runner.kernels->attend(at, {0, at.length}, runner.scratch(thread));
      if (one_memory) forget(at, thread);
    }
  });
}

// One token for each stream. A task is one head of a block of streams.
void AttentionRound::by_streams(int blocks) const {
  runner.team.run(runner.weights.heads * blocks, worth_sharing(), [&](int task, int thread) {
    const int head = task / blocks, block = task % blocks;
    const int first = count * block / blocks, size = count * (block + 1) / blocks - first;
    Attention lone[kStreamsAtOnce];
    for (int i = 0; i < size; ++i) lone[i] = describe(segments[first + i], head);
    runner.kernels->attend_each(lone, size, runner.scratch(thread));
  });
}

void AttentionRound::by_queries(int parts) const {
  remember_all();
  runner.team.run(units() * parts, true, [&](int task, int thread) {
    const Attention at = unit(task / parts);
    const int first = at.length * (task % parts) / parts,
              end = at.length * (task % parts + 1) / parts;
    if (end > first) runner.kernels->attend(at, {first, end - first}, runner.scratch(thread));
  });
}

// With more threads than heads, a lone query's keys are shared out, and then its values' features.
void AttentionRound::by_keys(int parts) const {
  remember_all();
  const AttentionShape& s = runner.weights.shape;
  auto scores = [&](int index) { return shared_scores + index * attention_scratch_floats(s); };
  runner.team.run(units() * parts, true, [&](int task, int thread) {
    runner.kernels->score_part(unit(task / parts), task % parts, parts, scores(task / parts),
                               runner.scratch(thread));
  });
  const int lanes = ceil_div(s.d_head, kLane), pieces = least(parts, lanes);
  runner.team.run(units() * pieces, true, [&](int task, int thread) {
    const int first = lanes * (task % pieces) / pieces, end = lanes * (task % pieces + 1) / pieces;
    runner.kernels->mix_part(unit(task / pieces), {first * kLane, (end - first) * kLane},
                             scores(task / pieces), runner.scratch(thread));
  });
}

}  // namespace txl
