// The elementwise part of a softmax between its matrix products, fused over a block of logits.
#pragma once

#include "common/device.h"

namespace dclmdb {

// Each row x becomes weight * softmax(x + offsets).
struct SoftmaxRows {
  float* logits;         // [rows, columns]
  const float* offsets;  // [columns]
  const float* weights;  // [rows]
  float* log_sums;       // [rows]: log sum exp(x + offsets)
  int64_t rows, columns;
};

void run_op(const SoftmaxRows& op, Device& device);

}  // namespace dclmdb
