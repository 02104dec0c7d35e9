// The ranker's forward pass. ranking/mlp.py has the NumPy version.
#pragma once

#include "common/device.h"

namespace dclmdb {

constexpr int kHiddenUnits = 32;

// score = <x, linear_weight> + <relu(x hidden_weight + hidden_bias), output_weight>
struct PredictMlp {
  const float *features, *linear_weight, *hidden_weight, *hidden_bias, *output_weight;
  int64_t row_count, feature_count;
  float* scores;
};

void run_op(const PredictMlp& op, Device& device);

}  // namespace dclmdb
