// Exact top-k from the vectors. Most scores are only computed approximately.
#pragma once

#include "common/topk.h"

namespace dclmdb {

struct TopkScreened {
  // `scores` is null; the bias and outputs have a leading [biases] dimension.
  TopkSelect select;
  const float *users, *items;  // [rows, d] and [items, d]
  int64_t d, biases;
};

class Shortlist;

// Adds a chunk of a user's approximate scores to the shortlist of each bias. After the last chunk,
// writes the results.
void update_shortlists(const TopkScreened& op, int64_t user, Shortlist* lists, float* scores,
                       int64_t first, int64_t count);

void run_op(const TopkScreened& op, Device& device);

}  // namespace dclmdb
