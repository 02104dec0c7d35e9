// Advances the states of `recurrent`. dclmdb_ext/retrieval/recurrent.py has the NumPy reference.
#pragma once

#include "common/recurrent.h"

namespace dclmdb {

struct AdvanceRecurrentStates {
  const float* item_vectors;  // [items, d], of length 1
  float* parameters;          // read only; see LayerParameters
  const LayerShape* layers;
  const int64_t* indptr;  // [sequence_count + 1]
  const int32_t* items;
  const int16_t *gaps, *types;  // rows of the context table
  int64_t d, context_count, layer_count, channel_count, sequence_count;
  float temperature;
  float* states;   // [sequence_count, 2, channel_count]: the averages, then their weight sums
  float* vectors;  // [sequence_count, d]; an empty sequence leaves its row unchanged
};

void run_op(const AdvanceRecurrentStates& op, Device& device);

}  // namespace dclmdb
