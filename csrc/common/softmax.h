// The softmax's log partition function with its gradients, and a fused training step that uses it.
#pragma once

#include "common/row_update.h"

namespace dclmdb {

// log_sums[b] = log sum_j exp(<w_b, z_j> + offsets_j), and the gradients of their weighted sum.
struct LogPartition {
  const float *w, *z;  // [rows, d], [columns, d]
  const float* offsets;
  const float* weights;  // [rows]
  int64_t rows, columns, d;
  bool allow_bfloat16;  // round matrix operands to bfloat16, if the hardware supports it
  float* log_sums;
  float *w_gradient, *z_gradient;  // both may be null
};

// Cross-entropy for rows that each have one target. The logits are inverse_temperature times the
// dot products. Each row's target logit is subtracted from log_sums and from both gradients, unless
// the target is out of range. `offsets` may be null.
struct SoftmaxTerms : LogPartition {
  const int64_t* targets;  // [rows]; may be null on CUDA
  float inverse_temperature;
};

// One sampled-softmax training step for a batch of users, with cosine / temperature as the logits.
struct SoftmaxStep {
  Table user_table, item_table;
  const int64_t* indptr;  // CSR matrix of all users' positives
  const int32_t* positives;
  const float* weights;  // parallel to `positives`, or null
  const float* offsets;  // [items]
  const int64_t *users, *candidates;
  const float* candidate_offsets;
  int64_t n_users, n_positives, n_candidates, d;  // n_positives counts this batch only
  float temperature;
  bool allow_bfloat16;
  Rates rates;
  float* metrics;  // [2]: the summed loss and the summed weight of the positives
};

void run_op(const LogPartition& op, Device& device);
void run_op(SoftmaxTerms op, Device& device);
void run_op(const SoftmaxStep& op, Device& device);

}  // namespace dclmdb
