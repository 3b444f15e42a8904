#include "sampler.h"

#include <math.h>
#include <string.h>

#include <algorithm>

namespace txl {
namespace {

txl_status not_finite() {
  return fail(TXL_NOT_FINITE,
              "the model's distribution is not finite; run txl-export parity on this backend");
}

// The first index whose running sum passes this share of the total.
template <class Weight>
int64_t pick(int64_t count, double uniform, const Weight& weight) {
  double total = 0, sum = 0;
  for (int64_t i = 0; i < count; ++i) total += weight(i);
  int64_t i = 0;
  while (i < count - 1 && (sum += weight(i)) <= uniform * total) ++i;
  return i;
}

}  // namespace

// Each cluster is followed by room for the head's totals, and for a vector's overhang.
float* Sampler::values(const Array<float>& array, int cluster) const {
  return array.data() + w_.clusters[cluster].first + cluster * (kMostClusters + kLane);
}

txl_status Sampler::start(const float* hidden, const float* first) {
  const size_t room = w_.vocab_size + w_.n_clusters * (kMostClusters + kLane);
  TXL_TRY(log_probs_.reserve(room));
  TXL_TRY(weights_.reserve(room));
  hidden_ = hidden;
  float* head = log_probs_.data();
  if (first) memcpy(head, first, 4 * size_t(head_.columns(0)));
  if (!first) TXL_TRY(head_.log_probs(hidden, 1, 0, head));
  for (int i = 0; i < w_.n_clusters; ++i) {
    totals_[i] = i ? head[w_.clusters[0].count + i - 1] : 0, known_[i] = false;
  }
  return compute(0);
}

txl_status Sampler::compute(int cluster) {
  if (known_[cluster]) return TXL_OK;
  float* log_probs = values(log_probs_, cluster);
  const int count = w_.clusters[cluster].count;
  if (cluster) {
    TXL_TRY(head_.log_probs(hidden_, 1, cluster, log_probs));
    const float total = totals_[cluster];
    for (int i = 0; i < count; ++i) log_probs[i] += total;
  }
  // A softmax with any NaN is NaN throughout.
  peaks_[cluster] = runner_.kernels->peak(log_probs, count);
  known_[cluster] = true;
  return isfinite(peaks_[cluster]) && !isnan(log_probs[0]) ? TXL_OK : not_finite();
}

// The log of a cluster's tempered mass. Its tokens' weights go to `weights_`.
txl_status Sampler::weigh(int cluster, double temperature, double& log_mass) {
  TXL_TRY(compute(cluster));
  const float sum =
      runner_.kernels->sum_exp(values(log_probs_, cluster), w_.clusters[cluster].count,
                               peaks_[cluster], float(1 / temperature), values(weights_, cluster));
  log_mass = peaks_[cluster] / temperature + log(sum);
  return isfinite(sum) ? TXL_OK : not_finite();
}

int Sampler::pick_within(int cluster, double uniform) const {
  const float* weights = values(weights_, cluster);
  const int count = w_.clusters[cluster].count;
  // Four sums side by side, since one long chain of additions is what takes the time.
  auto block = [&](int start) {
    double sums[4] = {};
    for (int i = start; i < start + kStrip; i += 4) {
      for (int j = 0; j < 4; ++j) sums[j] += weights[i + j];
    }
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  };
  const int whole = count / kStrip * kStrip;
  double total = 0, sum = 0;
  for (int i = 0; i < whole; i += kStrip) total += block(i);
  for (int i = whole; i < count; ++i) total += weights[i];
  int i = 0;
  for (double next; i < whole && (next = sum + block(i)) <= uniform * total; i += kStrip)
    sum = next;
  while (i < count && (sum += weights[i]) <= uniform * total) ++i;
  while (i == count || weights[i] == 0) --i;  // rounding ran off the end
  return w_.clusters[cluster].first + i;
}

txl_status Sampler::sample_by_cluster(double temperature, const double*& uniforms, int64_t& id) {
  const int n = w_.n_clusters;
  double masses[kMostClusters];
  bool weighed[kMostClusters] = {true};
  TXL_TRY(weigh(0, temperature, masses[0]));
  for (int i = 1; i < n; ++i) {
    masses[i] =
        totals_[i] / temperature + most(0.0, 1 - 1 / temperature) * log(w_.clusters[i].count);
  }
  for (;;) {
    const double top = *std::max_element(masses, masses + n);
    const int i =
        n == 1 ? 0 : int(pick(n, *uniforms++, [&](int64_t c) { return exp(masses[c] - top); }));
    if (!weighed[i]) {
      const double bound = masses[i];
      TXL_TRY(weigh(i, temperature, masses[i]));
      weighed[i] = true;
      if (*uniforms++ > exp(least(0.0, masses[i] - bound))) continue;
    }
    id = pick_within(i, *uniforms++);
    return TXL_OK;
  }
}

// Adds those of a cluster's tokens that could be chosen to the heap of waiting ones.
txl_status Sampler::offer(int cluster, int64_t k, float floor) {
  TXL_TRY(compute(cluster));
  const float* log_probs = values(log_probs_, cluster);
  const int first = w_.clusters[cluster].first, count = w_.clusters[cluster].count;
  Candidate* const waiting = waiting_.data();
  if (k == 1) floor = peaks_[cluster];
  for (int i = 0; i < count; ++i) {
    if (!(log_probs[i] >= floor)) continue;
    waiting[n_waiting_++] = {log_probs[i], first + i};
    if (n_waiting_ < 4 * k + kStrip) continue;
    std::nth_element(waiting, waiting + k - 1, waiting + n_waiting_,
                     [](const Candidate& a, const Candidate& b) { return b < a; });
    n_waiting_ = k, floor = most(floor, waiting[k - 1].log_prob);
  }
  std::make_heap(waiting, waiting + n_waiting_);
  return TXL_OK;
}

// A tail is computed only once its total is as high as the best token that is still waiting.
txl_status Sampler::choose(int64_t k, double mass, double temperature, double log_total) {
  TXL_TRY(waiting_.reserve(w_.vocab_size));
  TXL_TRY(chosen_.reserve(w_.vocab_size));
  // All the tokens below this together hold less than what top-p leaves out.
  const float floor =
      mass < 1 ? float(temperature * (log((1 - mass) / w_.vocab_size) + log_total - 1e-3) - 1e-3)
               : -INFINITY;
  bool offered[kMostClusters] = {};
  n_waiting_ = n_chosen_ = 0;
  for (double sum = 0; n_chosen_ < k && sum < mass;) {
    int best = -1;
    for (int i = 0; i < w_.n_clusters; ++i) {
      if (!offered[i] && (best < 0 || totals_[i] > totals_[best])) best = i;
    }
    if (best >= 0 && (!n_waiting_ || totals_[best] >= waiting_[0].log_prob)) {
      offered[best] = true;
      TXL_TRY(offer(best, k - n_chosen_, floor));
      continue;
    }
    if (!n_waiting_) break;
    std::pop_heap(waiting_.data(), waiting_.data() + n_waiting_);
    const Candidate next = chosen_[n_chosen_++] = waiting_[--n_waiting_];
    if (mass < 1) sum += exp(next.log_prob / temperature - log_total);
  }
  return n_chosen_ ? TXL_OK : not_finite();
}

txl_status Sampler::sample(const txl_sampling& rule, const double*& uniforms, int64_t& id) {
  const double temperature = most(rule.temperature, 1e-30);
  const int64_t k = rule.temperature == 0 ? 1 : least<int64_t>(rule.top_k, w_.vocab_size);
  if (!k && rule.top_p == 1) return sample_by_cluster(temperature, uniforms, id);
  double log_total = 0;
  for (int i = 0; !k && temperature != 1 && i < w_.n_clusters; ++i) {
    double mass;
    TXL_TRY(weigh(i, temperature, mass));
    log_total = i ? most(log_total, mass) + log1p(exp(-fabs(log_total - mass))) : mass;
  }
  TXL_TRY(choose(k ? k : w_.vocab_size, k ? 1 : rule.top_p, temperature, log_total));
  auto weight = [&](int64_t i) {
    return exp((double(chosen_[i].log_prob) - chosen_[0].log_prob) / temperature);
  };
  if (k && rule.top_p < 1) {
    double total = 0, sum = 0;
    for (int64_t i = 0; i < n_chosen_; ++i) total += weight(i);
    int64_t kept = 0;
    while (kept < n_chosen_ && sum < rule.top_p * total) sum += weight(kept++);
    n_chosen_ = kept;
  }
  id = chosen_[pick(n_chosen_, *uniforms++, weight)].id;
  return TXL_OK;
}

txl_status Sampler::top(int64_t k, int64_t* ids, float* log_probs) {
  TXL_TRY(choose(k, 1, 1, 0));
  if (n_chosen_ < k) return not_finite();
  for (int64_t i = 0; i < k; ++i) ids[i] = chosen_[i].id, log_probs[i] = chosen_[i].log_prob;
  return TXL_OK;
}

}  // namespace txl
