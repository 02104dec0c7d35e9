#include "cpu/row_update.h"

namespace dclmdb {

void run_op(const RowUpdate& op, Device& device) {
  const int64_t d = op.d;
  auto accumulate = [&](float* sum, const Occurrence* group, int64_t count,
                        auto get_prefetch_position) {
    compute_weighted_sum(sum, d, count, [&](int64_t j, int64_t column, int64_t width) {
      prefetch_row(op.gradients + get_prefetch_position(j) * d + column, width);
      return Term<float>{1, op.gradients + group[j].position * d};
    });
  };
  update_rows(op.table, op.rows, op.occurrences, d, op.rates, device, accumulate);
}

}  // namespace dclmdb
