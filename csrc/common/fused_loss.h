// The DCLMDB loss on gathered rows. The forward pass saves K + 3 score gradients per example, which
// with the rows is all that the backward pass needs.
#pragma once

#include "common/loss.h"

namespace dclmdb {

// [examples, K, d] with unit stride in d. Absent when `data` is null.
struct Rows {
  void* data;
  int64_t example_stride, negative_stride;

  template <class T>
  DCLMDB_HOST_DEVICE T* get_row(int64_t example, int64_t k = 0) const {
    return static_cast<T*>(data) + example * example_stride + k * negative_stride;
  }
};

struct LossRows {
  Rows w, z_pos, z_neg, u, i_pos;
};

struct LossInput {
  LossRows rows;
  Dtype dtype;
  int64_t examples, negatives, d;

  DCLMDB_HOST_DEVICE int64_t get_gradient_offset(int64_t example) const {
    return example * (kScoreNegatives + negatives);
  }
};

// The void pointers below point to float64 for float64 rows, and otherwise to float32.
struct FusedLoss : LossInput {
  LossSettings settings;
  const void* weights;  // [examples] or null
  void* losses;         // [examples]
  void* score_gradients;
  void* total;  // the sum of the losses times total_scale, or null
  double total_scale;
  LossRows gradients;  // gradients of `total`, or null; only the CPU kernel writes them
};

struct FusedLossBackward : LossInput {
  const void* score_gradients;
  const void* loss_gradient;  // one per example, or a scalar if the stride is 0
  int64_t loss_gradient_stride;
  double loss_gradient_scale;
  LossRows gradients;
};

void run_op(const FusedLoss& op, Device& device);
void run_op(const FusedLossBackward& op, Device& device);

}  // namespace dclmdb
