// Candidate generation. features/reference_kernels.py has the NumPy versions.
#pragma once

#include "requests/neighbours.h"

namespace dclmdb {

// The constraints on which items can be recommended to each query of a batch.
struct Eligibility {
  CsrIndices excluded;      // a row for each query
  const bool* item_filter;  // [item_count], where false excludes an item; or null
  int64_t query_count, item_count;

  bool passes_filter(int64_t item) const { return !item_filter || item_filter[item]; }
};

// Each query's top k items by the weighted sum of its history's neighbour weights.
struct RetrieveByHistory {
  CsrIndices history;
  const float* entry_weights;
  NeighbourMatrix neighbours;  // if `targets` is null, the identity matrix is used
  Eligibility eligibility;
  int64_t k;
  int64_t* output;  // [query_count, k], padded with -1
};

struct Proposals {
  const int64_t* items;  // best first; values outside [0, item_count) are skipped
  int64_t row_stride, width;
  int64_t count;  // the number of candidates to take from `items`
};

// Merges the sources in order, taking the top eligible items of each and skipping duplicates.
struct MergeCandidates {
  std::vector<Proposals> sources;
  Eligibility eligibility;
  int64_t width;
  int32_t* output;  // [query_count, width]: ascending, and padded with -1
};

void run_op(const RetrieveByHistory& op, Device& device);
void run_op(const MergeCandidates& op, Device& device);

}  // namespace dclmdb
