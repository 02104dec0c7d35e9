// Fold-in: computes a user vector from a history. GradientFoldIn in model/user_encoders.py is the
// reference implementation.
#pragma once

#include "requests/topk_single.h"

namespace dclmdb {

struct FoldIn {
  const int64_t* indptr;  // [user_count + 1] into `positives`
  const int32_t* positives;
  const float* weights;        // one for each of `positives`, or null
  const float *items, *table;  // a row for each item that `positives` can name
  const float* pool;           // [pool_size, d]: the items that negatives are sampled from
  const float* offsets;        // [pool_size]
  const float* norms;          // [norm_count], indexed by the history's length
  const float* step_sizes;     // [step_count]
  int64_t user_count, pool_size, d, norm_count, step_count, negative_count;
  float history_penalty;
  float* output;  // [user_count, d]
};

void run_op(const FoldIn& op, const QuantizedItems& pool, Device& device);

}  // namespace dclmdb
