// An example's item slots are its positive followed by its negatives. A loss that uses them only
// through their scores needs no [examples, slots, d] copy of the rows or of their gradients.
#pragma once

#include "common/row_update.h"

namespace dclmdb {

struct Slots {
  const float* users;    // [examples, d]
  const int64_t* items;  // [examples, slots]
  int64_t examples, slots, parts, d;
};

// Splits the user and item vectors into `parts` equal blocks, and computes each dot product.
struct SlotScores : Slots {
  const float* table;
  float* scores;  // [examples, slots, parts]
};

// Applies the row-wise optimiser to the item gradients implied by the score gradients.
struct SlotUpdate : Slots {
  Table table;
  const float* score_gradients;    // [examples, slots, parts]
  const float* positive_gradient;  // [examples, d] or null: added for slot 0
  Rates rates;
};

void run_op(const SlotScores& op, Device& device);
void run_op(const SlotUpdate& op, Device& device);

}  // namespace dclmdb
