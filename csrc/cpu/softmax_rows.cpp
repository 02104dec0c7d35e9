// Each thread processes whole rows, in a buffer padded to a multiple of the vector width.
#include "common/softmax_rows.h"

#include <vector>

#include "cpu/exponentiate.h"

namespace dclmdb {

void run_op(const SoftmaxRows& op, Device& device) {
  device.for_each_chunk(op.rows, 32, [&](int64_t row, int64_t end) {
    std::vector<float> terms(ceil_div(op.columns, kLanes<float>) * kLanes<float>);
    for (; row < end; ++row) {
      float* x = op.logits + row * op.columns;
      combine_rows(terms.data(), 1.0f, x, 1.0f, op.offsets, op.columns);
      std::fill(terms.begin() + op.columns, terms.end(), -INFINITY);
      const Exponentials exponentials = exponentiate_logits(terms.data(), terms.size());
      scale_row(x, op.weights[row] / exponentials.sum, terms.data(), op.columns);
      op.log_sums[row] = exponentials.compute_log_sum();
    }
  });
}

}  // namespace dclmdb
