// Runs many training steps of BPR, IPS or DCLMDB in one call.
//
// A step has two phases, each followed by a barrier, in which every row is owned by one thread or
// warp. In phase 1, a user's owner scores that user's examples, saves their score gradients and
// copies of w and u, and updates W and U; item rows are only read. In phase 2, an item's owner sums
// score gradient * saved row over the item's occurrences, and updates Z and I.
//
// The batch fixes the summation order, so the result does not depend on scheduling.
#pragma once

#include "common/loss.h"
#include "common/row_update.h"

namespace dclmdb {

// Column indices in an example's row of `metrics`.
enum MetricColumn { kMetricLoss, kMetricActiveU, kMetricActiveI, kMetricCount };

struct PairwiseSteps {
  Table w, z, u, i;
  const int64_t *users, *positives;  // [examples]
  const int64_t* negative_items;     // [examples, negatives]
  const float* weights;              // [examples] or null
  int64_t examples, negatives, d, batch_size;
  LossSettings settings;
  double first_lr, lr_change, l2;  // lr increases by lr_change after each step
  float* metrics;                  // [examples, kReportWidth]

  DCLMDB_HOST_DEVICE int64_t get_step_count() const { return ceil_div(examples, batch_size); }

  DCLMDB_HOST_DEVICE int get_batch_size(int64_t step) const {
    return select_min(batch_size, examples - step * batch_size);
  }

  DCLMDB_HOST_DEVICE Rates get_rates(int64_t step) const {
    return {static_cast<float>(first_lr + step * lr_change), static_cast<float>(l2)};
  }

  // An example has 1 + K item slots: its positive, then its negatives.
  DCLMDB_HOST_DEVICE int get_slot_count() const { return 1 + negatives; }

  DCLMDB_HOST_DEVICE int64_t get_item(int64_t example, int slot) const {
    return slot == 0 ? positives[example] : negative_items[example * negatives + slot - 1];
  }

  DCLMDB_HOST_DEVICE void record_metrics(int64_t example, float loss, float u_gradient,
                                         float i_gradient) const {
    metrics[example * kMetricCount + kMetricLoss] = loss;
    metrics[example * kMetricCount + kMetricActiveU] = u_gradient != 0;
    metrics[example * kMetricCount + kMetricActiveI] = i_gradient != 0;
  }
};

// The buffers that phase 1 writes and phase 2 reads, indexed by position in the batch.
struct StepBuffers {
  float *old_w, *old_u;    // [batch, d]; old_u is written only where L_u is active
  float* score_gradients;  // [batch, kScoreNegatives + K]
  int width;

  StepBuffers(const PairwiseSteps& op, Device& device)
      : old_w(device.allocate_scratch<float>(op.get_batch_size(0) * op.d)),
        old_u(device.allocate_scratch<float>(op.u.values ? op.get_batch_size(0) * op.d : 0)),
        score_gradients(device.allocate_scratch<float>(op.get_batch_size(0) *
                                                       (kScoreNegatives + op.negatives))),
        width(kScoreNegatives + op.negatives) {}

  DCLMDB_HOST_DEVICE float* get_score_gradients(int64_t position) const {
    return score_gradients + position * width;
  }
};

void run_op(const PairwiseSteps& op, Device& device);

}  // namespace dclmdb
