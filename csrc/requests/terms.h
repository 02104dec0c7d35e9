// Overlap between the attributes of a history and those of each candidate.
#pragma once

#include "requests/features.h"

namespace dclmdb {

// For each attribute, the inner product of the candidate's terms with the weighted sum of the
// history's terms, under two sets of weights.
struct SumSharedTerms {
  CsrIndices history;
  const float *first_weights, *second_weights;  // one weight per history entry
  CsrIndices item_terms;
  const float* term_values;        // one value per entry of item_terms
  const int32_t* term_attributes;  // [term_count]
  int64_t term_count, attribute_count;
  Candidates candidates;
  float* output;  // [query_count, width, attribute_count, 2]
};

void run_op(const SumSharedTerms& op, Device& device);

}  // namespace dclmdb
