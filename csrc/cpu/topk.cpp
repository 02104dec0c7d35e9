// Each row is processed by one thread.
#include "cpu/shortlist.h"

namespace dclmdb {

void run_op(const TopkSelect& op, Device& device) {
  device.for_each_chunk(op.rows, ceil_div(1 << 16, op.items + 64), [&](int64_t begin, int64_t end) {
    Shortlist list(op);
    for (int64_t row = begin; row < end; ++row) {
      float* scores = op.scores + row * op.items;
      mask_seen_items(op, row, scores, 0, op.items);
      list.start_row(op.bias, 0);
      list.add_scores(scores, 0, op.items);
      list.write_results(row);
    }
  });
}

}  // namespace dclmdb
