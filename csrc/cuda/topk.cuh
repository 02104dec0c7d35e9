#pragma once

#include "common/topk.h"

namespace dclmdb {

// Top-k selection from float16 products. Items that could be in the top k are rescored from the
// vectors, so the result is exact. Rows are padded to a multiple of 4 scores, with a bias of -inf.
struct TopkRescored {
  TopkSelect select;
  const float *users, *items;  // [rows, d], [items, d]
  const float* scales;         // [rows]: the exact score is scale * (score +- error_bound)
  float error_bound;
  int64_t d;
};

void run_op(const TopkRescored& op, Device& device);

}  // namespace dclmdb
