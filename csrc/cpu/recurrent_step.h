// The loss and all gradients of one training batch of `recurrent`.
// dclmdb_ext/methods/recurrent/network.py has the same computation in torch.
#pragma once

#include "common/recurrent.h"

namespace dclmdb {

// Removes one candidate from the softmax of the rows in [begin, end), which lie in one window.
struct CandidateMask {
  int64_t begin, end, column;
};

// d, `window`, `candidate_count` and the layer sizes are multiples of 32.
struct RecurrentStep {
  const float* item_table;  // [items, d]
  float* parameters;        // read only; see LayerParameters
  const LayerShape* layers;
  const int64_t* items;        // `rows` inputs, `rows` targets and `candidate_count` candidates
  const float* offsets;        // added to the logits of those targets and candidates
  const int64_t* contexts;     // [rows, 2] indices into the context table
  const bool* is_start;        // [rows]; the first row of each window is a start regardless
  const float* weights;        // [rows]
  const CandidateMask* masks;  // ordered by `begin`
  const uint8_t* noise;        // [rows, d + the sum of `hidden`]; null without dropout
  int64_t d, context_count, layer_count, rows, window, candidate_count, mask_count;
  int dropout_threshold;  // a unit is dropped if its noise is below this
  float temperature;
  bool allow_bfloat16;
  float* loss;  // the weighted sum over the rows
  float* parameter_gradient;
  float* item_gradients;  // a row for each of `items`
};

void run_op(const RecurrentStep& op, Device& device);

}  // namespace dclmdb
