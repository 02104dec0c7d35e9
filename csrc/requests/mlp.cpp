// The hidden units of a few rows stay in registers. A row's score does not depend on its batch.
#include "requests/mlp.h"

#include "cpu/simd.h"

namespace dclmdb {

void run_op(const PredictMlp& op, Device& device) {
  constexpr int kWidth = kLanes<float>, kVectors = kHiddenUnits / kWidth, kRows = 8 / kVectors;
  device.for_each_chunk(op.row_count, 8192, [&](int64_t row, int64_t end) {
    for (; row < end; row += kRows) {
      const float* x[kRows];
      Vector<float> units[kRows][kVectors];
      float scores[kRows] = {};
      for (int r = 0; r < kRows; ++r) {
        x[r] = op.features + std::min(row + r, end - 1) * op.feature_count;
        for (int v = 0; v < kVectors; ++v) units[r][v] = load(op.hidden_bias + v * kWidth);
      }
      for (int64_t f = 0; f < op.feature_count; ++f) {
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          scores[r] += x[r][f] * op.linear_weight[f];
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) {
            units[r][v] += x[r][f] * load(op.hidden_weight + f * kHiddenUnits + v * kWidth);
          }
        }
      }
      for (int r = 0; r < std::min<int64_t>(kRows, end - row); ++r) {
        Vector<float> sum{};
        for (int v = 0; v < kVectors; ++v) {
          sum += compute_max(units[r][v], Vector<float>{}) * load(op.output_weight + v * kWidth);
        }
        op.scores[row + r] = scores[r] + sum_lanes<float>(sum);
      }
    }
  });
}

}  // namespace dclmdb
