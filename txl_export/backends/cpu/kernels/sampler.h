// Exact sampling and top-k that skip clusters. `backends/sampling.py` is the plain form, and uses
// the same uniforms in the same order.
#pragma once

#include "head.h"

namespace txl {

class Sampler {
 public:
  Sampler(Runner& runner, Head& head) : runner_(runner), w_(runner.weights), head_(head) {}

  // `first` is the row's cluster 0, or null to compute it.
  txl_status start(const float* hidden, const float* first);
  txl_status sample(const txl_sampling& rule, const double*& uniforms, int64_t& id);
  txl_status top(int64_t k, int64_t* ids, float* log_probs);

 private:
  struct Candidate {
    float log_prob;
    int id;
    bool operator<(const Candidate& other) const {
      return log_prob != other.log_prob ? log_prob < other.log_prob : id > other.id;
    }
  };

  txl_status compute(int cluster);
  txl_status weigh(int cluster, double temperature, double& log_mass);
  txl_status sample_by_cluster(double temperature, const double*& uniforms, int64_t& id);
  int pick_within(int cluster, double uniform) const;
  // Fills `chosen_`, best first, up to k tokens or until their probabilities reach `mass`.
  txl_status choose(int64_t k, double mass, double temperature, double log_total);
  txl_status offer(int cluster, int64_t k, float floor);
  float* values(const Array<float>& array, int cluster) const;

  Runner& runner_;
  const Weights& w_;
  Head& head_;
  const float* hidden_ = nullptr;
  Array<float> log_probs_, weights_;
  Array<Candidate> waiting_, chosen_;
  int64_t n_waiting_ = 0, n_chosen_ = 0;
  float totals_[kMostClusters], peaks_[kMostClusters];
  bool known_[kMostClusters];
};

}  // namespace txl
